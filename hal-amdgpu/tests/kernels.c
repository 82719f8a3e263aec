// Kernels for what is particular to AMD GPUs.
typedef unsigned long word;
#define EXPORT __attribute__((visibility("protected")))
#define KERNEL EXPORT __attribute__((amdgpu_kernel)) void

EXPORT word table[4] = {10, 20, 30, 40};

KERNEL add(word *to, word addend) { *to += addend + table[0] - 10; }

// Only a pointer, which a function reads, leads from a kernel to `hidden`.
EXPORT word unused = 1, hidden = 2, *pointer = &hidden;
__attribute__((noinline)) static word peek(void) { return *pointer; }
KERNEL indirect(word *to) { *to = peek(); }

KERNEL narrow(word *to, unsigned char a, unsigned b, unsigned short c, word d) {
  to[0] = a, to[1] = b, to[2] = c, to[3] = d;
}

KERNEL shape(word *to) {
  to[0] = __builtin_amdgcn_workgroup_size_x(), to[1] = __builtin_amdgcn_workgroup_size_y();
  to[2] = __builtin_amdgcn_workgroup_size_z(), to[3] = __builtin_amdgcn_grid_size_x();
  to[4] = __builtin_amdgcn_grid_size_y(), to[5] = __builtin_amdgcn_grid_size_z();
}

// The last thread of the grid says where it is.
KERNEL corner(word *to) {
  word y = __builtin_amdgcn_workgroup_id_y() * __builtin_amdgcn_workgroup_size_y() + __builtin_amdgcn_workitem_id_y();
  word z = __builtin_amdgcn_workgroup_id_z() * __builtin_amdgcn_workgroup_size_z() + __builtin_amdgcn_workitem_id_z();
  if (y + 1 == __builtin_amdgcn_grid_size_y() && z + 1 == __builtin_amdgcn_grid_size_z()) to[0] = y, to[1] = z;
}

// Each level takes at least 256 bytes of stack.
__attribute__((noinline)) static word descend(word depth) {
  volatile word frame[32];
  frame[depth % 32] = depth;
  return depth ? descend(depth - 1) + frame[depth % 32] : 0;
}

KERNEL recurse(word *to, word depth) { *to = descend(depth); }

__attribute__((amdgpu_flat_work_group_size(1, 128))) KERNEL small(word *to) { *to = 1; }

struct pair { word first, second; };
KERNEL wide(word *to, struct pair pair) { *to = pair.second; }

KERNEL await(volatile word *flag) {
  while (!*flag) __builtin_amdgcn_s_sleep(1);
}

KERNEL trap_later(volatile word *flag) {
  while (!*flag) __builtin_amdgcn_s_sleep(1);
  __builtin_trap();
}
