// A library for LD_PRELOAD. Each sync of its process takes SYNC_DELAY_US longer, and adds a byte to SYNC_COUNT_FILE.

#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

static int delay_us, count_file;

__attribute__((constructor)) static void start(void) {
    delay_us = atoi(getenv("SYNC_DELAY_US"));
    count_file = open(getenv("SYNC_COUNT_FILE"), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    // Only the state directory is slow, so the agent and the tasks do without the library.
    unsetenv("LD_PRELOAD");
}

static int slowly(long call, int file) {
    usleep(delay_us);
    return write(count_file, ".", 1) == 1 ? syscall(call, file) : -1;
}

int fsync(int file) { return slowly(SYS_fsync, file); }

int fdatasync(int file) { return slowly(SYS_fdatasync, file); }
