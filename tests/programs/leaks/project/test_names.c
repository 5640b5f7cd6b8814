int parse_name(const char *text);

int main(void)
{
    for (int round = 0; round < 10; round++)
        if (parse_name("inject") != 6)
            return 1;
}
