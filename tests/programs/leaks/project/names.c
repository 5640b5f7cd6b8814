#include <stdlib.h>
#include <string.h>

int parse_name(const char *text)
{
    char *copy = strdup(text);
    int length = strlen(copy);
    if (!*getenv("LEAK"))
        free(copy);
    return length;
}
