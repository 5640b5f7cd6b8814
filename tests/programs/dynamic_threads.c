/* Prints whether OpenMP may change the number of threads. */
#include <omp.h>
#include <stdio.h>

int main(void) { printf("%d\n", omp_get_dynamic()); }
