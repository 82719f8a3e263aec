// For tests of the checker. A scenario runs in a child, and says which findings it should cause.
#pragma once
#include "test.h"

// The construct on the next line causes a finding, whose first line has that place and both phrases.
#define EXPECT(severity, variable, phrase) \
  (printf("offramp: check: %s: \t%s:%d\t%s\t%s\n", severity, __FILE_NAME__, __LINE__ + 1, variable, phrase), fflush(stdout))
#define WARNING(variable, phrase) EXPECT("warning", variable, phrase)
#define ERROR(variable, phrase) EXPECT("error", variable, phrase)

static inline int occurrences(const char *text, const char *words) {
  int count = 0;
  for (; (text = strstr(text, words)); text++) count++;
  return count;
}

// Whether one line of `text` has all of `phrases`, which tabs separate.
static inline int has_line_with(const char *text, const char *phrases) {
  int found = 0;
  for (char *rest = strdup(text), *line; !found && (line = strsep(&rest, "\n"));) {
    found = 1;
    for (char *others = strdup(phrases), *phrase; (phrase = strsep(&others, "\t"));) found &= strstr(line, phrase) != NULL;
  }
  return found;
}

// The child has had the findings that it expected, and no others. Its status is 1 after an error.
static inline struct child as_expected(struct child child) {
  for (char *rest = strdup(child.out), *line; (line = strsep(&rest, "\n"));) CHECK_CHILD(child, has_line_with(child.err, line));
  int errors = occurrences(child.out, "check: error: "), warnings = occurrences(child.out, "check: warning: ");
  CHECK_CHILD(child, occurrences(child.err, "check: error: ") == errors && occurrences(child.err, "check: warning: ") == warnings);
  CHECK_CHILD(child, occurrences(child.err, "\n  fix: ") == errors + warnings && occurrences(child.err, "check: summary: ") == 1);
  CHECK_CHILD(child, WIFEXITED(child.status) && WEXITSTATUS(child.status) == (errors > 0));
  return child;
}

#define CHECKED(scenario, ...) as_expected(RUN(scenario, "OFFRAMP_CHECK=1", "OFFRAMP_CHECK_SAMPLING=off" __VA_OPT__(, ) __VA_ARGS__))
// The entry also has this text.
#define CHECKED_SAYING(scenario, words)      \
  do {                                       \
    struct child child_ = CHECKED(scenario); \
    CHECK_CHILD(child_, said(child_, words)); \
  } while (0)
