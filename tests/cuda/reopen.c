/* Opens the driver twice over, uses it and unloads it, three times. */
#include "api.h"

#define CALL(name, ...) OK(((__typeof__(name) *)symbol_of(driver, #name))(__VA_ARGS__))

int main(void)
{
    for (int round = 0; round < 3; round++) {
        void *first = dlopen("libcuda.so.1", RTLD_NOW), *driver = dlopen("libcuda.so.1", RTLD_LAZY);
        CUcontext context;
        CUdeviceptr p;
        CALL(cuCtxCreate_v2, &context, 0, 0); CALL(cuMemAlloc_v2, &p, 100 + round); CALL(cuMemFree_v2, p);
        dlclose(first), dlclose(driver);
        CHECK(!dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), "the driver stays loaded");
    }
}
