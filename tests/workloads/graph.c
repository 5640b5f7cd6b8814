/* Keeps as many small blocks as it is told, in a hash table whose entries also point to each other at random. */
#include <stdlib.h>

struct entry {
    struct entry *next, *related;
    long key;
};

struct entry **table;

int main(int argc, char **argv)
{
    long count = argc > 1 ? atol(argv[1]) : 1000000, buckets = count / 4;
    table = calloc(buckets, sizeof *table);
    for (long key = 0; key < count; key++) {
        struct entry **bucket = &table[random() % buckets], *entry = malloc(sizeof *entry);
        *entry = (struct entry){*bucket, table[random() % buckets], key};
        *bucket = entry;
    }
}
