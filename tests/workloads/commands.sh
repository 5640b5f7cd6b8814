#!/bin/sh
# A thousand short commands, as a build or a suite of tests has them.
for _ in $(seq 250); do
    /bin/true
    /bin/echo word
    cat /dev/null
    ls -d /
done
