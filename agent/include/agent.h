/* Subscribe to the events of this process. Link with -lagent, except for the regions and switches at the end.
 * docs/subscribing.md and docs/functions.md are the manual.
 *
 * A callback runs in the thread that caused the event, perhaps inside malloc or the loader.
 * It must take no lock but agent_lock's: no mutex, no stdio, no dlopen. It must return, and not
 * by longjmp or an exception. It may call malloc and free. */
#ifndef INJECT_AGENT_H
#define INJECT_AGENT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The version of this header. Each release that adds to it counts up by one, and takes nothing away. */
#define AGENT_VERSION 2

/* Kinds of event, which are also the bits of a set. */
enum {
    AGENT_ALLOC = 1 << 0,        /* After a block was allocated. */
    AGENT_FREE = 1 << 1,         /* Before a block is freed or reallocated. `size` is 0 unless the call gives it. */
    AGENT_ALLOC_FAILED = 1 << 2, /* `address` is the block that a failed realloc has kept, or 0. */
    AGENT_MAP = 1 << 3,          /* After a range was mapped. */
    AGENT_UNMAP = 1 << 4,        /* Before a call that may take a range's pages away. */
    AGENT_PROTECT = 1 << 5,      /* After a range's protection became `detail`. */
    AGENT_LOAD = 1 << 6,         /* Before a library's constructors run. */
    AGENT_UNLOAD = 1 << 7,       /* Before a library is unmapped. */
    /* A call itself: before it is made if the priority is negative, and otherwise after. */
    AGENT_HEAP_CALL = 1 << 8,
    AGENT_MAPPING_CALL = 1 << 9,
    /* A traced function, or a region, whose `address` is 0. An entry has `arguments`. An exit has a `result` if
     * `settled` is set. Changing them does nothing. */
    AGENT_ENTER = 1 << 10,
    AGENT_EXIT = 1 << 11,
    AGENT_GPU_ALLOC = 1 << 12,        /* After CUDA or HIP has allocated memory, or has failed to free it. */
    AGENT_GPU_FREE = 1 << 13,         /* Before it is freed. The size is 0 if its allocation was not seen. */
    AGENT_GPU_ALLOC_FAILED = 1 << 14, /* `error` is CUDA's or HIP's. */
    AGENT_GPU_MAP = 1 << 15,          /* After cuMemMap. */
    AGENT_GPU_UNMAP = 1 << 16         /* Before cuMemUnmap. */
};

/* The `detail` of a GPU event is a space in its low byte, and flags. */
enum {
    AGENT_SPACE_DEVICE,
    AGENT_SPACE_MANAGED,
    AGENT_SPACE_PINNED,
    AGENT_HAS_STREAM = 1 << 8,   /* The call is stream-ordered. */
    AGENT_IS_HANDLE = 1 << 9,    /* `address` is the handle of an array, or one from cuMemCreate. */
    AGENT_IS_IMPORTED = 1 << 10, /* Another process has allocated the memory. */
    AGENT_IS_AMD = 1 << 11       /* The call is HIP's, and not CUDA's. */
};

/* A flag in the `detail` of an AGENT_HEAP_CALL: the call is a free, so setting `error` does nothing. Since version 2. */
enum { AGENT_CANNOT_FAIL = 1 << 0 };

/* Flags for agent_subscribe. */
enum {
    /* The callback runs with agent_lock held. Not for the two kinds of call. */
    AGENT_LOCKED = 1 << 0,
    /* It first gets an AGENT_MAP named "existing" for each range that is mapped already. This implies
     * AGENT_LOCKED. */
    AGENT_REPLAY = 1 << 1,
    /* Install no hook: the host reports mappings through agent_report. */
    AGENT_EXTERNAL = 1 << 2,
    /* Save the call stack of each event that is queued, for agent_call_stack. Since version 2. */
    AGENT_KEEP_STACKS = 1 << 3
};

/* Later releases add fields at the end. agent_event_size tells which of them the running agent has. */
struct agent_event {
    uint32_t kind;
    /* For AGENT_UNMAP, 1 if only the pages go and the range stays mapped. */
    uint32_t detail;
    /* The function or system call, which lasts for ever; or the library's path, which does not. */
    const char *name;
    size_t name_length;
    uintptr_t address;
    size_t size;
    /* The next four are for calls. Before one, a callback may change its arguments. It may also settle it,
     * so that it is not made: by setting `settled`, and either `result` or `error`. */
    uintptr_t arguments[6];
    uintptr_t result;
    int32_t error;
    uint32_t settled;
    /* For GPU events. The device is -1 if it is not known. */
    uintptr_t stream;
    int64_t device;
};

/* The AGENT_VERSION and the sizeof(struct agent_event) of the agent that runs the callbacks. It may be older or newer
 * than this header.
 *
 * The library of version 1 lacks these two functions, agent_try_lock and agent_call_stack. To run with it too, declare
 * those that you use with `#pragma weak`, and test each for null. */
uint32_t agent_version(void);
uint32_t agent_event_size(void);

/* A callback returns 0, or anything else to get no more events. */
typedef int (*agent_callback)(struct agent_event *event, void *context);

/* Lower priorities run first, and equal ones in the order of subscription. `release`, if not null, is
 * called with the context when the callback can no longer run, even if this fails.
 *
 * Returns a handle, which is positive, or a negated error: EINVAL for unknown bits, EUSERS beyond 64
 * subscriptions, ENOTSUP if the hooks are turned off or cannot be installed, or if a function that frees memory
 * cannot be patched. */
int64_t agent_subscribe(uint32_t kinds, int32_t priority, uint32_t flags, agent_callback callback, void *context,
                        void (*release)(void *context));

/* When it returns, no thread is in the callback. From a callback or under agent_lock it does not wait. */
void agent_unsubscribe(int64_t handle);

/* The one lock that callbacks may share with the rest of the program. It is recursive. While a thread
 * holds it, that thread's events for AGENT_LOCKED callbacks are queued, and they are delivered before any
 * other thread gets it. Other callbacks still run at once, and may find the holder's work half done.
 * The holder is under the same rules as a callback. */
void agent_lock(void);
void agent_unlock(void);

/* Like agent_lock, but never waits. Returns 0 if it has taken the lock, -EBUSY if another thread holds it, or -ENOTSUP
 * if agent_version is 1. */
int agent_try_lock(void);

/* In a callback, writes the call stack of its event into `frames`, innermost first. The first frame is the program's
 * call that caused the event. Each is an address within a call instruction.
 *
 * Returns the number of frames written, or -ENOTSUP if agent_version is 1. Heap, mapping and GPU events have a stack,
 * and so has the entry to a function. A queued event has one only with AGENT_KEEP_STACKS. */
intptr_t agent_call_stack(uintptr_t *frames, size_t capacity);

/* Delivers an AGENT_MAP or AGENT_UNMAP named "external". */
void agent_report(uint32_t kind, uintptr_t address, size_t size);

/* Makes a system call that nobody hears of. Returns its result, or a negated error. */
intptr_t agent_unhooked(long number, const uintptr_t arguments[6]);

/* Provokes events of these kinds. Returns how many did not arrive, and writes their names into `missing`
 * as snprintf would. */
int agent_self_test(uint32_t kinds, char *missing, size_t capacity);

/* Subscribes to the entries and exits of the functions that a glob matches or, if that is null, of the one that
 * starts at an address. Returns as agent_subscribe does; or -ENOENT if there is no such function, or -EPERM if one
 * cannot be hooked, and then writes why into `reason` as snprintf would. */
int64_t agent_attach(const char *glob, uintptr_t address, agent_callback callback, void *context,
                     void (*release)(void *context), char *reason, size_t capacity);

/* Sends every call of one function to `replacement`, until agent_unsubscribe. Before the first, `*original` is
 * set to a way to call the function as it was. Returns as agent_attach does. */
int64_t agent_replace(const char *glob, uintptr_t address, uintptr_t replacement, uintptr_t *original, char *reason,
                      size_t capacity);

/* What a library for `inject-run --subscriber` defines. It is called before main, and returns 0 if it has started. */
int agent_subscriber_v1(void);

/* The functions below need no library. A running agent finds this variable through a note and fills it in, and
 * without one they only test it. Use them, not these. */
enum { AGENT_MARK_ENTER, AGENT_MARK_EXIT, AGENT_MARK_PROCESS_OFF, AGENT_MARK_PROCESS_ON, AGENT_MARK_THREAD_OFF,
       AGENT_MARK_THREAD_ON };
__attribute__((weak, visibility("hidden"), used)) void (*volatile agent_marker)(uint32_t, const char *, size_t);
static inline __attribute__((always_inline)) void agent_mark(uint32_t what, const char *name)
{
    __asm__ volatile(".pushsection .note.inject.marker, \"a\", %%note\n.balign 4\n.long 7, 4, 2\n.asciz \"inject\"\n"
                     ".balign 4\n.long agent_marker - .\n.popsection" ::);
    if (__builtin_expect(agent_marker != 0, 0))
        agent_marker(what, name, __builtin_strlen(name));
}

/* A region is seen as a call of a function with its name. It ends on the thread that began it. */
#define agent_region_enter(name) agent_mark(AGENT_MARK_ENTER, name)
#define agent_region_exit(name) agent_mark(AGENT_MARK_EXIT, name)

/* A call or region is recorded if both the process and its thread are on when it begins. */
#define agent_record_calls(on) agent_mark((on) ? AGENT_MARK_PROCESS_ON : AGENT_MARK_PROCESS_OFF, "")
#define agent_record_thread_calls(on) agent_mark((on) ? AGENT_MARK_THREAD_ON : AGENT_MARK_THREAD_OFF, "")

#ifdef __cplusplus
}
#endif
#endif
