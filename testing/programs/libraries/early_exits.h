// The ways in which a child of early_start.c can end while its GPU is starting.
#pragma once
#include "early.h"

#include <pthread.h>
#include <signal.h>

static void *exit_from_thread(void *unused) { exit(EXIT_STATUS); }
static void exit_from_handler(int number) { exit(EXIT_STATUS); }

// Ends the program in the way that `how` names, once the log has the line `when`.
static void exit_during_start(const char *how, const char *when) {
  if (when) await_log(when);
  pthread_t thread;
  if (!strcmp(how, "thread")) CHECK(!pthread_create(&thread, NULL, exit_from_thread, NULL)), pthread_join(thread, NULL);
  if (!strcmp(how, "signal")) signal(SIGUSR1, exit_from_handler), kill(getpid(), SIGUSR1), pause();
  exit(EXIT_STATUS);
}
