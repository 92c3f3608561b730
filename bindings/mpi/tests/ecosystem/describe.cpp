// Prints what a header says of each name in the file `names`: a constant's value, or the type of anything
// else. C++ can print a type, and sees through its typedefs.

#include <cstddef>
#include <cstdio>
#include <cxxabi.h>
#include <dlfcn.h>
#include <type_traits>
#include <typeinfo>

#include HEADER

static const char *spelt(const std::type_info &type) {
    return abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr);
}

template <typename T> static void constant(const char *name, T value) {
    // An enumerator and an int are the same to a program.
    const char *type = spelt(std::is_enum_v<T> ? typeid(int) : typeid(T));
    auto bits = (std::ptrdiff_t)value;
    // An address in the library counts from the library's start, which moves.
    Dl_info library;
    if (std::is_pointer_v<T> && dladdr((void *)bits, &library))
        bits -= (std::ptrdiff_t)library.dli_fbase;
    std::printf("%s = %td of type %s\n", name, bits, type);
}

#define CONSTANT(it) constant(#it, it);
#define DECLARED(it) std::printf("%s has type %s\n", #it, spelt(typeid(__typeof__(it))));
#define LAYOUT(type)                                                                               \
    std::printf("%s: %zu bytes, aligned to %zu, with fields at %zu, %zu and %zu\n", #type,         \
                sizeof(type), alignof(type), offsetof(type, MPI_SOURCE), offsetof(type, MPI_TAG),  \
                offsetof(type, MPI_ERROR));

int main() {
#include "names"
    LAYOUT(MPI_Status)
#ifndef MPI_ABI
    LAYOUT(MPI_F08_status)
#endif
}
