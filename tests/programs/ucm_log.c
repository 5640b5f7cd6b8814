/* Written against UCX's header. Sets three handlers, makes each call, and prints every callback.
 * Addresses are shown from the start of the memory in use, so that two runs print the same. */
#include "common.h"
#include <sys/shm.h>
#include <ucm/api/ucm.h>

/* With this glibc, libucm refuses a handler for UCM_EVENT_SBRK. */
#ifndef CALLS
#define CALLS (0xff & ~UCM_EVENT_SBRK)
#endif

enum { PAGE = 4096, RANGES = UCM_EVENT_VM_MAPPED | UCM_EVENT_VM_UNMAPPED };

static char *volatile base;
static char log_text[1 << 14];
/* The compiler assumes that libc's functions do not call back into this file. */
static volatile int log_length, is_logging;

#define LOG(...) (log_length += sprintf(log_text + log_length, __VA_ARGS__))
#define STEP(call) (LOG("%s\n", #call), is_logging = 1, (void)(call), is_logging = 0)

static long at(const void *address) { return address == MAP_FAILED ? -1 : address ? ((char *)address - base) / PAGE : -2; }

static void on_event(ucm_event_type_t type, ucm_event_t *e, void *name)
{
    if (!is_logging)
        return;
    LOG("  %s %#x ", (char *)name, type);
    switch (type) {
    case UCM_EVENT_MMAP: LOG("%ld %ld %zu %d %d %d\n", at(e->mmap.result), at(e->mmap.address), e->mmap.size, e->mmap.prot, e->mmap.flags, e->mmap.fd); break;
    case UCM_EVENT_MUNMAP: LOG("%d %ld %zu\n", e->munmap.result, at(e->munmap.address), e->munmap.size); break;
    case UCM_EVENT_MREMAP:
        LOG("%ld %ld %zu %zu %d\n", at(e->mremap.result), at(e->mremap.address), e->mremap.old_size, e->mremap.new_size, e->mremap.flags);
#ifdef HAS_NEW_ADDRESS
        LOG("    onto %ld\n", at(e->mremap.new_address));
#endif
        break;
    case UCM_EVENT_SHMAT: LOG("%ld %ld %d\n", at(e->shmat.result), at(e->shmat.shmaddr), e->shmat.shmflg); break;
    case UCM_EVENT_SHMDT: LOG("%d %ld\n", e->shmdt.result, at(e->shmdt.shmaddr)); break;
    case UCM_EVENT_SBRK: LOG("%ld %ld\n", at(e->sbrk.result), (long)e->sbrk.increment); break;
    case UCM_EVENT_MADVISE: LOG("%d %ld %zu %d\n", e->madvise.result, at(e->madvise.addr), e->madvise.length, e->madvise.advice); break;
    case UCM_EVENT_BRK: LOG("%d %ld\n", e->brk.result, at(e->brk.addr)); break;
    default: LOG("%ld %zu\n", at(e->vm_mapped.address), e->vm_mapped.size);
    }
}

static void meddle(ucm_event_type_t type, ucm_event_t *e, void *unused)
{
    if (type == UCM_EVENT_MMAP)
        e->mmap.prot = PROT_READ;
    else
        e->munmap.result = 0;
}

int main(void)
{
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS, segment = shmget(IPC_PRIVATE, 2 * PAGE, 0600);
    ucs_status_t status = ucm_set_event_handler(RANGES | CALLS, 5, on_event, "late");
    CHECK(status == UCS_OK, "status %d", status);
    ucm_set_event_handler(RANGES | CALLS, -5, on_event, "early");
    ucm_set_event_handler(RANGES, 5, on_event, "last");
    LOG("test %d\n", ucm_test_events(RANGES));

    ucm_orig_munmap(base = ucm_orig_mmap(NULL, 64 * PAGE, PROT_NONE, flags, -1, 0), 64 * PAGE);
    STEP(mmap(base, 8 * PAGE, PROT_READ | PROT_WRITE, flags, -1, 0));
    STEP(mmap(base + PAGE, PAGE, PROT_READ, flags | MAP_FIXED, -1, 0));
    STEP(madvise(base, PAGE, MADV_DONTNEED));
    STEP(madvise(base, PAGE, MADV_NORMAL));
    STEP(mremap(base + 4 * PAGE, 4 * PAGE, 6 * PAGE, 0));
    STEP(munmap(base, 10 * PAGE));
    STEP(munmap(base + 1, PAGE));
    STEP(shmat(segment, base, 0));
    shmctl(segment, IPC_RMID, NULL);
    STEP(shmdt(base));
    STEP(ucm_mmap(base, PAGE, PROT_READ, flags, -1, 0));
    STEP(ucm_orig_madvise(base, PAGE, MADV_DONTNEED));
    STEP(ucm_munmap(base, PAGE));
    STEP(ucm_vm_mmap(base, 3));
    ucm_unset_event_handler(UCM_EVENT_VM_UNMAPPED, on_event, "late");
    STEP(ucm_vm_munmap(base, 3));

    ucm_set_event_handler(UCM_EVENT_MMAP | UCM_EVENT_MUNMAP, -1, meddle, NULL);
    STEP(mmap(base, PAGE, PROT_NONE, flags, -1, 0));
    STEP(munmap(base, PAGE));
    ucm_unset_event_handler(UCM_EVENT_MMAP | UCM_EVENT_MUNMAP, meddle, NULL);
    LOG("still there, and readable: %d\n", *base);

#ifdef HAS_NEW_ADDRESS
    /* libucm does not tell of the range that is replaced, so the two would differ in that. */
    ucm_unset_event_handler(RANGES, on_event, "early");
    ucm_unset_event_handler(RANGES, on_event, "last");
    STEP(mremap(base, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, base + 20 * PAGE));
    STEP(ucm_mremap(base + 20 * PAGE, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, base + 30 * PAGE));
    LOG("moved to %ld\n", at(ucm_orig_mremap(base + 30 * PAGE, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, base)));
    ucm_set_event_handler(RANGES, -5, on_event, "again");
#endif

    base = sbrk(0);
    STEP(sbrk(4 * PAGE));
    STEP(sbrk(-PAGE));
    STEP(brk(base + PAGE));
    STEP(ucm_sbrk(PAGE));
    STEP(ucm_orig_sbrk(-2 * PAGE));
    LOG("break %ld\n", at(sbrk(0)));

    ucm_set_external_event(UCM_EVENT_VM_UNMAPPED);
    LOG("external test %d\n", ucm_test_external_events(UCM_EVENT_VM_UNMAPPED));
    fputs(log_text, stdout);
    return 0;
}
