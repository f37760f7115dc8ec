/* The machine's limit: spawn_loop THREADS RUNS PROGRAM [ARGUMENT...] prints the seconds that all the runs took. */
#include <fcntl.h>
#include <pthread.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

extern char **environ;
static atomic_long runs_left;

static void *spawn_until_done(void *command) {
    char **argv = command;
    while (atomic_fetch_sub(&runs_left, 1) > 0) {
        pid_t child;
        int status;
        if (posix_spawn(&child, argv[0], NULL, NULL, argv, environ) || waitpid(child, &status, 0) < 0 || status) {
            fprintf(stderr, "%s failed\n", argv[0]);
            exit(1);
        }
    }
    return NULL;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    if (argc < 4 || atoi(argv[1]) < 1) return 2;
    int count = atoi(argv[1]);
    runs_left = atol(argv[2]);
    int report = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0);
    dup2(open("/dev/null", O_WRONLY | O_CLOEXEC), STDOUT_FILENO);
    pthread_t threads[count];
    double started = now();
    for (int i = 0; i < count; i++) pthread_create(&threads[i], NULL, spawn_until_done, argv + 3);
    for (int i = 0; i < count; i++) pthread_join(threads[i], NULL);
    dprintf(report, "%f\n", now() - started);
    return 0;
}
