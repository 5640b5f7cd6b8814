/* Keeps as many small blocks as it is told, in lists of four that hang from a table. Each also points to a neighbour. With a
 * second argument, the lists and the neighbours are chosen at random, so that a scan misses the cache at every step. */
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
        struct entry **bucket = &table[(argc > 2 ? random() : key / 4) % buckets], *entry = malloc(sizeof *entry);
        *entry = (struct entry){*bucket, table[(argc > 2 ? random() : key / 8) % buckets], key};
        *bucket = entry;
    }
}
