// Lets a test that runs under qemu start another aarch64 program. Linux could do that only through
// binfmt_misc, which is a setting of the whole machine. The linker's --wrap sends the calls here.
#define _GNU_SOURCE
#include <elf.h>
#include <fcntl.h>
#include <limits.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// qemu looks for this among the libraries when a program names it, but not when it is the program.
#define LOADER "/lib/ld-linux-aarch64.so.1"

typedef char *const Strings[];

static int is_aarch64(const char *path) {
  Elf64_Ehdr header = {0};
  int file = access(path, X_OK) ? -1 : open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return 0;
  int is_whole = read(file, &header, sizeof header) == sizeof header;
  close(file);
  return is_whole && !memcmp(header.e_ident, ELFMAG, SELFMAG) && header.e_machine == EM_AARCH64;
}

// Replaces `path` and `arguments` with a command line of qemu's, if the program needs that. It
// allocates only on the stack, because it may run between fork and exec.
#define EMULATE(path, arguments)                                                      \
  char own[PATH_MAX] = "";                                                            \
  if (!strcmp(path, "/proc/self/exe") && readlink(path, own, PATH_MAX - 1) > 0) path = own; \
  if (!strcmp(path, LOADER)) path = LIBRARIES LOADER;                                 \
  size_t count = 0;                                                                   \
  while (arguments[count]) count++;                                                   \
  char *line[count + 6];                                                              \
  if (count && is_aarch64(path)) {                                                    \
    char *start[] = {QEMU, "-L", LIBRARIES, "-0", arguments[0], (char *)path};        \
    memcpy(line, start, sizeof start);                                                \
    memcpy(line + 6, arguments + 1, count * sizeof *line);                            \
    path = QEMU, arguments = line;                                                    \
  }

int __real_execve(const char *, Strings, Strings);
int __wrap_execve(const char *path, Strings arguments, Strings environment) {
  EMULATE(path, arguments);
  return __real_execve(path, arguments, environment);
}

int __real_execvp(const char *, Strings);
int __wrap_execvp(const char *path, Strings arguments) {
  EMULATE(path, arguments);
  return __real_execvp(path, arguments);
}

int __real_posix_spawnp(pid_t *, const char *, const void *, const void *, Strings, Strings);
int __wrap_posix_spawnp(pid_t *child, const char *path, const void *actions, const void *attributes, Strings arguments,
                        Strings environment) {
  EMULATE(path, arguments);
  return __real_posix_spawnp(child, path, actions, attributes, arguments, environment);
}
