// Makes each call of offramp/rpc.h. Built both as C and as C++, into one library.
#include <offramp/rpc.h>
#include <string.h>

#define REQUIRE(holds) if (!(holds)) return __LINE__

static uint64_t hash_counted(void *argument) {
  const unsigned char *bytes = (const unsigned char *)argument;
  uint64_t hash = 1;
  for (int at = 0; at < bytes[0]; at++) hash = (hash + bytes[at]) * 0x9e3779b97f4a7c15u;
  return hash;
}

#ifdef __cplusplus
extern "C" int calls_from_cpp(const char *path) {
#else
int calls_from_c(const char *path) {
#endif
  static unsigned char bytes[1000], back[1003];
  for (int at = 0; at < 1000; at++) bytes[at] = (unsigned char)(at * 37);
  for (int size = 1; size < 130; size++) {
    bytes[0] = (unsigned char)size;
    offramp_host_function function = OFFRAMP_HOST_FUNCTION(hash_counted);
    REQUIRE(offramp_host_call(function, bytes, (size_t)size) == hash_counted(bytes));
  }

  void *file = offramp_fopen(path, "w");
  REQUIRE(offramp_fwrite(bytes, 10, 100, file) == 100);
  REQUIRE(offramp_fclose(file) == 0);
  REQUIRE(offramp_fclose(file) == -1);
  file = offramp_fopen(path, "rb");
  back[1000] = 9;
  REQUIRE(offramp_fread(back, 1, 1003, file) == 1000);
  REQUIRE(!memcmp(back, bytes, 1000) && back[1000] == 9);
  REQUIRE(offramp_fclose(file) == 0);

  int once = 0;
  const char unterminated[] = {'a', 'b'};
  REQUIRE(offramp_printf("header\n") == 7);
  REQUIRE(offramp_printf("%d %lld %.2f %g %s %.2s %c %p\n", --once, -5000000000ll, 0.25f, 1e100,
                         "text", unterminated, 'c', (void *)16) == 42);
  REQUIRE(once == -1);
  return 0;
}
