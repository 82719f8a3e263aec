// A library that tests load and unload. Its device global has a constructor and a destructor.
#pragma omp begin declare target
// Makes an image that is never unloaded show in the process's size.
char ballast[64 * 1024];

struct Account {
  int total, *farewell = nullptr;
  Account() : total(100) {
    for (unsigned i = 0; i < sizeof ballast; i += 4096) ((volatile char *)ballast)[i] = 1;
  }
  ~Account() {
    if (farewell) *farewell = total;
  }
};
Account account;
#pragma omp end declare target

// Returns the device's total. The destructor will store it in `farewell`, which is pinned or null.
extern "C" int deposit(int amount, int *farewell) {
  int total;
#pragma omp target map(from : total) is_device_ptr(farewell)
  {
    account.farewell = farewell;
    total = account.total += amount * ballast[0];
  }
  return total;
}
