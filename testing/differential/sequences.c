// Runs seeded random sequences of constructs and routines, and prints the state after each step: the
// host's memory, the device's, and what is present. Two runtimes that agree print the same.
//
// Usage: sequences FIRST_SEED COUNT. A step's line is `step [rule] | state`. The rule names the
// accepted difference that the step can bring about, as docs/compatibility.md has it.
// flags: -fopenmp-version=51
#include "../programs/support/test.h"

#define PRAGMA(...) EXPANDED_PRAGMA(__VA_ARGS__)
#define EXPANDED_PRAGMA(...) _Pragma(#__VA_ARGS__)
enum { STEPS = 40, A = 12, PAYLOAD = 3, ROWS = 3 };

// --- The data ---

typedef struct { int n, tag, *values; } Row;
#pragma omp declare mapper(Row r) map(r, r.values[ : r.n])

static int a[A], U[PAYLOAD], V[PAYLOAD], W[PAYLOAD], payloads[ROWS][PAYLOAD];
static struct { int x, w, *u, *v, y, z; } s;
static Row rows[ROWS];
int *g, *w;

// An int or a pointer of the data.
static struct cell {
  void *at;
  int *target;   // A pointer's value, which never changes. Null for an int.
  int mapping;   // Tells one mapping from another. Zero if the cell is absent.
  int is_known;  // Whether the device's copy has a value that both runtimes must agree on.
} cells[64];
static int cell_count, mappings_made, device, host, rows_stay, exits;

static void add_ints(int *first, int count) { EACH(i, count) cells[cell_count++] = (struct cell){first + i}; }
static void add_pointer(int **at, int *target) { cells[cell_count++] = (struct cell){at, *at = target}; }
#define EACH_CELL(c) for (struct cell *c = cells; c < cells + cell_count; c++)

static struct cell *cell_at(void *at) {
  EACH_CELL(c) if (c->at == at) return c;
  abort();
}

static uint64_t state;
static int below(int limit) {
  state = state * 6364136223846793005 + 1442695040888963407;
  return (state >> 33) % limit;
}

static void set_up(void) {
  device = omp_get_default_device(), host = omp_get_initial_device();
  add_ints(a, A), add_ints(U, PAYLOAD), add_ints(V, PAYLOAD), add_ints(*payloads, ROWS * PAYLOAD);
  add_ints(&s.x, 2), add_pointer(&s.u, U), add_pointer(&s.v, V), add_ints(&s.y, 2), add_pointer(&g, a);
  EACH(i, ROWS) {
    // An empty row may point into `a`, and then stands for whatever mapping that has.
    int is_empty = !below(4);
    rows[i].n = is_empty ? 0 : PAYLOAD;
    add_ints(&rows[i].tag, 1), add_pointer(&rows[i].values, is_empty ? a + 4 * i : payloads[i]);
  }
  add_ints(W, PAYLOAD), add_pointer(&w, W);
  EACH_CELL(c) if (!c->target) *(int *)c->at = c - cells;
  // LLVM's runtime miscounts an array that has a mapper. That cannot show while the array stays mapped.
  char *bytes = (char *)rows;
  rows_stay = below(4) > 0;
  EACH(i, rows_stay * 10 * STEPS) {
#pragma omp target enter data map(to : bytes[ : sizeof rows])
  }
  EACH_CELL(c) if (present(c->at)) c->mapping = mappings_made = c->is_known = 1;
}

// --- One directive ---

enum verb { ENTER, ENTER_ALLOC, ENTER_ALWAYS, EXIT, RELEASE, DELETE, EXIT_ALWAYS, UPDATE_TO, UPDATE_FROM,
            REGION, REGION_TO, REGION_ALWAYS, DATA, VERBS };
static const char *const verb_names[] = {"enter to", "enter alloc", "enter always to", "exit from", "exit release",
  "exit delete", "exit always from", "update to", "update from", "target tofrom", "target to", "target always", "data"};

static int enters(enum verb verb) { return verb <= ENTER_ALWAYS || verb >= REGION; }
static int leaves(enum verb verb) { return verb >= EXIT && verb <= EXIT_ALWAYS; }
static int is_update(enum verb verb) { return verb == UPDATE_TO || verb == UPDATE_FROM; }

// What a directive names. A span is storage that the compiler adds around members or for a pointer.
struct step {
  enum verb verb;
  struct part { char *begin, *end; int is_span; int **pointer; } parts[8];
  int count;
  char text[128];
  const char *rule;
  int names_structure, alone;  // Whether it names any part of `s`, and how: see classify_structure.
};

static void name(struct step *step, void *begin, size_t size, int **pointer) {
  step->parts[step->count++] = (struct part){begin, (char *)begin + size, 0, pointer};
}

static void span(struct step *step, void *begin, void *end) { step->parts[step->count++] = (struct part){begin, end, 1}; }

static int has(struct part part, void *at) { return part.begin <= (char *)at && (char *)at < part.end; }

enum { PARTLY = -1 };

// The one mapping that has all of a part, zero if none has any of it, or PARTLY.
static int mapping_of(struct part part) {
  int mapping = 0, seen = 0;
  EACH_CELL(c) if (has(part, c->at) || (part.begin == part.end && c->at == part.begin)) {
    if (seen++ && c->mapping != mapping) return PARTLY;
    mapping = c->mapping;
  }
  return mapping;
}

static void copy(void *to, void *from, struct cell *c, int to_device, int from_device) {
  CHECK(!omp_target_memcpy(to, from, c->target ? sizeof(int *) : sizeof(int), 0, 0, to_device, from_device));
}

// Notes what the step has mapped and unmapped, and gives the host's value to new storage that has none.
static void follow(struct step *step) {
  int was_absent[COUNT(cells)], first = mappings_made + 1;
  mappings_made += step->count + 1;
  EACH_CELL(c) {
    was_absent[c - cells] = !c->mapping;
    if (!present(c->at)) c->mapping = c->is_known = 0;
    else if (!c->mapping) {
      int part = 0;
      while (part < step->count && !has(step->parts[part], c->at)) part++;
      c->mapping = first + part, c->is_known = 1;
      int is_set = 0;
      EACH(i, step->count) {
        struct part it = step->parts[i];
        is_set |= step->verb != ENTER_ALLOC && !it.is_span && has(it, c->at);
        is_set |= (void *)it.pointer == c->at && (it.begin < it.end || present(it.begin));
      }
      if (!is_set) copy(omp_get_mapped_ptr(c->at, device), c->at, c, device, host);
    }
  }
  // A pointer whose data has gone may or may not equal the address of the next copy of that data.
  EACH_CELL(c) if (c->target && c->mapping) {
    struct cell *data = cell_at(c->target);
    if (!data->mapping && !was_absent[data - cells]) c->is_known = 0;
    EACH(i, step->count) {
      struct part it = step->parts[i];
      if ((void *)it.pointer != c->at) continue;
      if (data->mapping && was_absent[data - cells]) c->is_known = 1;
      // "A pointer that matches no mapping": LLVM's runtime makes it null.
      if (!data->mapping && it.begin == it.end) c->is_known = 0;
    }
  }
}

static int *device_pointer(struct cell *c) {
  int *value;
  copy(&value, omp_get_mapped_ptr(c->at, device), c, host, device);
  return value;
}

static int is_attached(int **pointer) {
  struct cell *c = cell_at(pointer);
  return c->is_known && present(c->target) && device_pointer(c) == omp_get_mapped_ptr(c->target, device);
}

static void print_state(void) {
  EACH_CELL(c) {
    if (c->target) {
      const char *copy = !c->mapping ? "-" : is_attached(c->at) ? "attached" : c->is_known && device_pointer(c) == c->target ? "host" : "other";
      // "A structure's pointers": LLVM's runtime never unmaps a pointer that clang adds for a section.
      int is_added = c->at == &g || (c->at == &w && __clang_major__ < 22);
      printf(" %s/%s", *(int **)c->at == c->target ? "kept" : "CHANGED", is_added ? "" : c->is_known ? copy : c->mapping ? "?" : "-");
    } else if (c->mapping) {
      printf(" %d/%d", *(int *)c->at, on_device(c->at));
    } else {
      printf(" %d/-", *(int *)c->at);
    }
  }
  puts("");
}

static void begin(struct step *step) { printf("%s [%s] |", step->text, step->rule), fflush(stdout); }
static void end(struct step *step) { exits += leaves(step->verb), follow(step), print_state(); }

// --- Where the runtimes may differ ---

// How often `s.u[:n]`, and `s.u[:n], s.v[:n]`, have entered without `s`.
static int entered_alone[2];

// Sets the step's rule. False for a step that is better left out.
static int classify(struct step *step) {
  int is_data = step->verb < REGION && !is_update(step->verb);
  EACH(i, step->count) {
    struct part part = step->parts[i];
    int mapping = mapping_of(part);
    if (mapping == PARTLY && enters(step->verb) && below(50)) return 0;
    if (mapping == PARTLY && !enters(step->verb) && !*step->rule) step->rule = "Wider than the mapping";
    EACH(j, i) {
      struct part other = step->parts[j];
      if (other.is_span && has(other, part.begin)) continue;
      int overlaps = has(other, part.begin) || has(part, other.begin);
      // A pointer outside every mapping may still match one, through its base.
      int is_empty = part.begin == part.end || other.begin == other.end;
      int may_match = is_empty && has((struct part){(char *)a, (char *)(a + A)}, part.begin) &&
                      has((struct part){(char *)a, (char *)(a + A)}, other.begin);
      int shares = mapping > 0 && mapping == mapping_of(other);
      if (may_match || (shares ? is_data : overlaps)) step->rule = "Aliases";
    }
  }
  return !*step->rule || !below(12);
}

// Clang 16 to 21 map the pointers of `s` along with its arrays. `alone` is an index of
// `entered_alone`, or -1 for a step that names `s` or its ints.
static void classify_structure(struct step *step, int alone) {
  step->names_structure = 1, step->alone = alone;
  int copies_over_pointers = alone < 0 && (step->verb == ENTER_ALWAYS || step->verb == REGION_ALWAYS);
  if (copies_over_pointers && (present(&s.u) || present(&s.v))) step->rule = "Attached pointers";
  if (__clang_major__ >= 22) return;
  int waiting = entered_alone[0] + entered_alone[1], is_whole = cell_at(&s.x)->mapping && cell_at(&s.z)->mapping;
  int is_usual = alone < 0 ? !waiting || (is_whole && !leaves(step->verb))
               : leaves(step->verb) ? entered_alone[alone] > 0 && (is_whole || waiting == 1)
               : is_whole || is_update(step->verb) || waiting == entered_alone[alone];
  if (!is_usual) step->rule = "A structure's pointers";
}

// --- The directives, in the forms that the compiler makes of them ---

static void take_steps(int count, int depth);

#define UPDATED(...) __VA_ARGS__
#define DIRECTIVES(body, ...)                                                     \
  switch (begin(&step), step.verb) {                                              \
  case ENTER: { PRAGMA(omp target enter data map(to : __VA_ARGS__)) } break;      \
  case ENTER_ALLOC: { PRAGMA(omp target enter data map(alloc : __VA_ARGS__)) } break; \
  case ENTER_ALWAYS: { PRAGMA(omp target enter data map(always, to : __VA_ARGS__)) } break; \
  case EXIT: { PRAGMA(omp target exit data map(from : __VA_ARGS__)) } break;      \
  case RELEASE: { PRAGMA(omp target exit data map(release : __VA_ARGS__)) } break; \
  case DELETE: { PRAGMA(omp target exit data map(delete : __VA_ARGS__)) } break;  \
  case EXIT_ALWAYS: { PRAGMA(omp target exit data map(always, from : __VA_ARGS__)) } break; \
  case UPDATE_TO: { PRAGMA(omp target update to(UPDATED(__VA_ARGS__))) } break;   \
  case UPDATE_FROM: { PRAGMA(omp target update from(UPDATED(__VA_ARGS__))) } break; \
  case REGION: { PRAGMA(omp target map(tofrom : __VA_ARGS__)) { body; } } break;  \
  case REGION_TO: { PRAGMA(omp target map(to : __VA_ARGS__)) { body; } } break;   \
  case REGION_ALWAYS: { PRAGMA(omp target map(always, tofrom : __VA_ARGS__)) { body; } } break; \
  default: PRAGMA(omp target data map(tofrom : __VA_ARGS__)) { within_data(&step, depth); } \
  }                                                                               \
  end(&step)

static void within_data(struct step *step, int depth) {
  int exits_before = exits;
  end(step);
  take_steps(below(3), depth + 1);
  // The end is an exit of whatever is there by now.
  step->verb = EXIT, step->rule = "";
  strcpy(step->text, "end of data");
  int first = mapping_of(step->parts[0]), shares = first > 0 && step->count > 1 && first == mapping_of(step->parts[1]);
  if (shares && exits > exits_before && !step->parts[0].is_span) step->rule = "Aliases";
  if (step->names_structure) classify_structure(step, step->alone);
  EACH(i, step->count) if (mapping_of(step->parts[i]) == PARTLY) step->rule = "Wider than the mapping";
  begin(step);
}

#define DESCRIBE(...) snprintf(step.text + strlen(step.text), 100, __VA_ARGS__)
#define ADMIT() if (!classify(&step)) return 0

// Returns whether the step was taken.
static int directive(int depth) {
  struct step step = {.verb = below(depth < 2 ? VERBS : DATA), .rule = ""};
  int offset = below(3) * 4 * below(2), *p = a + offset, k = below(2) * below(4), n = below(3) ? below(5 - k) : 4 - k;
  int *q = a + below(3) * 4, m = below(5), row = below(ROWS), count = 1 + below(ROWS - row), change = 100 * (1 + below(9));
  DESCRIBE("%s ", verb_names[step.verb]);
  switch (below(13)) {
  case 0: case 1:
    DESCRIBE("(a + %d)[%d:%d]", offset, k, n), name(&step, p + k, n * sizeof *p, NULL);
    ADMIT();
    DIRECTIVES(EACH(i, n) p[k + i] += change, p[k : n]);
    return 1;
  case 2:
    DESCRIBE("(a + %d)[%d:%d], (a + %d)[:%d]", offset, k, n, (int)(q - a), m);
    name(&step, p + k, n * sizeof *p, NULL), name(&step, q, m * sizeof *q, NULL);
    ADMIT();
    DIRECTIVES(EACH(i, n) p[k + i] += change; EACH(i, m) q[i] += 1000, p[k : n], q[ : m]);
    return 1;
  case 3:
    DESCRIBE("a"), name(&step, a, sizeof a, NULL);
    ADMIT();
    DIRECTIVES(a[k] += change, a);
    return 1;
  case 4:
    DESCRIBE("g[%d:%d]", k, n), name(&step, g + k, n * sizeof *g, NULL);
    ADMIT();
    DIRECTIVES(EACH(i, n) g[k + i] += change, g[k : n]);
    return 1;
  case 5:
    DESCRIBE("s"), name(&step, &s, sizeof s, NULL), classify_structure(&step, -1);
    ADMIT();
    DIRECTIVES(s.w += change, s);
    return 1;
  case 6:
    DESCRIBE("s.x, s.y"), span(&step, &s.x, &s.z), classify_structure(&step, -1);
    name(&step, &s.x, sizeof s.x, NULL), name(&step, &s.y, sizeof s.y, NULL);
    ADMIT();
    DIRECTIVES(s.y += change + s.x, s.x, s.y);
    return 1;
  case 7:
    DESCRIBE("s, s.u[:]"), name(&step, &s, sizeof s, NULL), name(&step, U, sizeof U, &s.u), classify_structure(&step, -1);
    // From clang 22, a region attaches a pointer only if it maps the pointer or its data.
    if (step.verb >= REGION && present(&s) && present(U) && !is_attached(&s.u)) return 0;
    ADMIT();
    // An update may name a variable only once.
#pragma push_macro("UPDATED")
#undef UPDATED
#define UPDATED(first, second) first
    DIRECTIVES(s.u[1] += change + s.z++, s, s.u[ : PAYLOAD]);
#pragma pop_macro("UPDATED")
    return 1;
  case 8: case 9: {
    int both = below(2), is_region = step.verb >= REGION && step.verb != DATA;
    DESCRIBE(both ? "s.u[:], s.v[:]" : "s.u[:]"), classify_structure(&step, both);
    if (__clang_major__ < 22 || is_region) span(&step, &s.u, both ? &s.v + 1 : &s.v);
    name(&step, U, sizeof U, &s.u);
    if (both) name(&step, V, sizeof V, &s.v);
    if (is_region && present(&s.u) && ((present(U) && !is_attached(&s.u)) || (present(V) && !is_attached(&s.v)))) return 0;
    ADMIT();
    entered_alone[both] += step.verb <= ENTER_ALWAYS || step.verb == DATA ? 1 : leaves(step.verb) ? -1 : 0;
    int is_nested = step.verb == DATA;
    if (both) {
      DIRECTIVES(s.u[0] += s.v[2]++, s.u[ : PAYLOAD], s.v[ : PAYLOAD]);
    } else {
      DIRECTIVES(s.u[2] += change, s.u[ : PAYLOAD]);
    }
    entered_alone[both] -= is_nested;
    return 1;
  }
  case 10:
    DESCRIBE("w, w[:]"), name(&step, &w, sizeof w, NULL), name(&step, W, sizeof W, &w);
    if (step.verb == ENTER_ALWAYS || step.verb == REGION_ALWAYS) step.rule = "Attached pointers";
    ADMIT();
#pragma push_macro("UPDATED")
#undef UPDATED
#define UPDATED(first, second) second
    DIRECTIVES(w[1] += change, w, w[ : PAYLOAD]);
#pragma pop_macro("UPDATED")
    return 1;
  default:
    DESCRIBE("rows[%d:%d]", row, count), name(&step, rows + row, count * sizeof *rows, NULL);
    EACH(i, count) name(&step, rows[row + i].values, rows[row + i].n * sizeof(int), &rows[row + i].values);
    if (step.verb == DELETE || step.verb == ENTER_ALWAYS || step.verb == EXIT_ALWAYS || step.verb == REGION_ALWAYS)
      step.rule = "Mappers";
    if (!rows_stay) step.rule = "Mappers";
    // A region reads the lengths, which storage that was never copied to lacks.
    if (step.verb == ENTER_ALLOC) return 0;
    ADMIT();
    DIRECTIVES(EACH(i, count) EACH(j, rows[row + i].n) rows[row + i].values[j] += rows[row + i].tag++, rows[row : count]);
    return 1;
  }
}

// Steps that name nothing: the host's writes, routines, and regions that find their data themselves.
static int other_step(void) {
  struct step step = {.verb = ENTER, .rule = ""};
  struct cell *c = cells + below(cell_count), *element = cells + below(A);
  int *p = element->at, change = 100 * (1 + below(9)), parts = 0;
  switch (below(6)) {
  case 0: case 1:
    strcpy(step.text, "the host writes"), begin(&step);
    EACH_CELL(it) if (!it->target && below(2)) *(int *)it->at += 1;
    break;
  case 2:
    if (c->target || !c->mapping) return 0;
    DESCRIBE("omp_target_memcpy to cell %d", (int)(c - cells)), begin(&step);
    copy(omp_get_mapped_ptr(c->at, device), &change, c, device, host);
    break;
  case 3:
    if (!element->mapping) return 0;
    DESCRIBE("target with a pointer to a[%d]", (int)(p - a)), begin(&step);
#pragma omp target data use_device_ptr(p)
#pragma omp target is_device_ptr(p)
    *p += 1;
#pragma omp target
    *p += change;
    break;
  case 4:
    EACH(i, A) parts += cells[i].mapping && (!i || cells[i - 1].mapping != cells[i].mapping);
    if (parts > 1) step.rule = "An implicit map over several mappings";
    if (parts > 1 ? below(12) : parts && !element->mapping) return 0;
    int index = p - a, touches = parts < 2;
    DESCRIBE("target with an implicit a"), begin(&step);
#pragma omp target
    if (touches) a[index] += change;
    break;
  default:
    if (!cell_at(&s.x)->mapping || !cell_at(&s.z)->mapping || !is_attached(&s.u)) return 0;
    DESCRIBE("target through s.u"), begin(&step);
#pragma omp target
    s.u[0] += change;
  }
  end(&step);
  return 1;
}

static void take_steps(int count, int depth) {
  while (count > 0) count -= below(4) ? directive(depth) : other_step();
}

int main(int argc, char **argv) {
  CHECK(argc == 3);
  for (long seed = atol(argv[1]); seed < atol(argv[1]) + atol(argv[2]); seed++) {
    printf("seed %ld\n", seed), fflush(stdout);
    // Each sequence has a process of its own, since a step may rightly stop it.
    if (!fork()) {
      prctl(PR_SET_DUMPABLE, 0);
      state = seed;
      require_device(), set_up(), take_steps(STEPS, 0);
      fflush(stdout), _exit(0);
    }
    int status;
    CHECK(wait(&status) > 0);
    if (status) puts(WIFSIGNALED(status) && WTERMSIG(status) != SIGABRT ? " crashed" : " stopped");
  }
}
