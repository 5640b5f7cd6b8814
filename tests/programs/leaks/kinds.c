/* Loses a list and a cycle, keeps only a pointer into the middle of a buffer, and keeps another list. */
// flags: -O0 -Wl,-z,now
#include "scrub.h"

struct node {
    struct node *next;
};

struct node *kept;
char *cursor;

static void keep_list(void) {
    for (int i = 0; i < 100; i++) {
        struct node *node = calloc(1, 2048);
        node->next = kept;
        kept = node;
    }
}

static void lose_list(void) {
    struct node *head = NULL;
    for (int i = 0; i < 10; i++) {
        struct node *node = calloc(1, 160);
        node->next = head;
        head = node;
    }
}

static void lose_cycle(void) {
    struct node *ring[3];
    for (int i = 0; i < 3; i++)
        ring[i] = calloc(1, 96);
    for (int i = 0; i < 3; i++)
        ring[i]->next = ring[(i + 1) % 3];
}

/* Only a pointer into its middle reaches the first block, and only the first block reaches the second. */
static void keep_middle(void) {
    struct node *buffer = calloc(1, 1024);
    buffer->next = calloc(1, 320);
    cursor = (char *)buffer + 200;
}

int main(void) {
    keep_list();
    lose_list();
    lose_cycle();
    keep_middle();
    scrub();
}
