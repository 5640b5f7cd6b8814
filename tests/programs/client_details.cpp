// Checks what version 2 of agent.h tells a callback: call stacks, the sizes of frees, and which calls cannot fail.
#include <agent.h>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <new>
#include <sys/mman.h>
#include <thread>

#define EXPECT(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

static const size_t SIZE = 12288;
static uintptr_t stack[2];
static volatile intptr_t depth;
static void *volatile block;
static volatile size_t freed_size;
static volatile uint32_t free_detail;

static int take_stack(agent_event *event, void *)
{
    if (event->size == SIZE || event->kind == AGENT_ENTER)
        depth = agent_call_stack(stack, 2);
    return 0;
}

static int watch_free(agent_event *event, void *)
{
    if (event->kind == AGENT_FREE && event->address == (uintptr_t)block)
        freed_size = event->size;
    if (event->kind == AGENT_HEAP_CALL && event->arguments[0] == (uintptr_t)block)
        free_detail = event->detail;
    return 0;
}

// Checks that `work` causes an event whose second frame is the call of this function.
template <typename Work> __attribute__((noinline)) static void expect_stack(Work work)
{
    depth = 0;
    work();
    EXPECT(depth == 2 && stack[1] == (uintptr_t)__builtin_return_address(0) - 1);
}

template <typename Work> static void expect_stack_of(uint32_t kind, Work work)
{
    int64_t handle = agent_subscribe(kind, 0, 0, take_stack, nullptr, nullptr);
    expect_stack(work);
    agent_unsubscribe(handle);
}

int main()
{
    EXPECT(agent_version() == AGENT_VERSION && agent_event_size() == sizeof(agent_event));
    expect_stack_of(AGENT_ALLOC, [] { block = malloc(SIZE); });
    expect_stack_of(AGENT_MAP, [] { block = mmap(nullptr, SIZE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); });
    expect_stack_of(AGENT_UNMAP, [] { munmap(block, SIZE); });
    int64_t attached = agent_attach("rand", 0, take_stack, nullptr, nullptr, nullptr, 0);
    expect_stack([] { freed_size = rand(); });
    agent_unsubscribe(attached);
    EXPECT(agent_call_stack(stack, 2) == 0);

    EXPECT(agent_subscribe(AGENT_FREE | AGENT_HEAP_CALL, -1, 0, watch_free, nullptr, nullptr) > 0);
    block = operator new(SIZE);
    operator delete(block, SIZE);
    EXPECT(freed_size == SIZE && free_detail == AGENT_CANNOT_FAIL);
    block = operator new(SIZE, std::align_val_t(64));
    operator delete(block, std::align_val_t(64));
    EXPECT(freed_size == 0);

    // The holder may not start a thread, so the other one is waiting already.
    static volatile int stage;
    std::thread other([] {
        while (stage == 0) {}
        stage = agent_try_lock();
    });
    EXPECT(agent_try_lock() == 0);
    for (stage = 1; stage == 1;) {}
    agent_unlock();
    other.join();
    EXPECT(stage == -EBUSY);
    puts("ok");
}
