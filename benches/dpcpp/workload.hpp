// The program that both sides run: 1,000 globals of 64 bytes in one image.
#pragma once

#include <cstdint>

#include <sycl/sycl.hpp>

using global = sycl::ext::oneapi::experimental::device_global<uint64_t[8]>;

// Each gets its number, from 1000 to 1999.
#define TEN(EACH, n) \
    EACH(n##0) EACH(n##1) EACH(n##2) EACH(n##3) EACH(n##4) \
    EACH(n##5) EACH(n##6) EACH(n##7) EACH(n##8) EACH(n##9)
#define HUNDRED(EACH, n) \
    TEN(EACH, n##0) TEN(EACH, n##1) TEN(EACH, n##2) TEN(EACH, n##3) TEN(EACH, n##4) \
    TEN(EACH, n##5) TEN(EACH, n##6) TEN(EACH, n##7) TEN(EACH, n##8) TEN(EACH, n##9)
#define ALL(EACH) \
    HUNDRED(EACH, 10) HUNDRED(EACH, 11) HUNDRED(EACH, 12) HUNDRED(EACH, 13) HUNDRED(EACH, 14) \
    HUNDRED(EACH, 15) HUNDRED(EACH, 16) HUNDRED(EACH, 17) HUNDRED(EACH, 18) HUNDRED(EACH, 19)

constexpr size_t global_count = 1000;
constexpr uint64_t first_value = 1000;

#define DECLARE(n) global g##n{uint64_t{n}};
ALL(DECLARE)

#define ADDRESS(n) &g##n,
inline global* const globals[global_count] = {ALL(ADDRESS)};

// Sums the first word of every global.
struct Sum {
    uint64_t* out;

    void operator()() const {
#define TERM(n) total += g##n[0];
        uint64_t total = 0;
        ALL(TERM)
        *out = total;
    }
};
