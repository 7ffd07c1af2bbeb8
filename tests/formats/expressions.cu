// Uses of a global that must give the same result as on a plain variable, which PLAIN selects.
// Each case is a kernel, and later cases see the stores of earlier ones.
#include <device_global.cuh>
#ifndef __CUDACC_RTC__
#include <cstdio>
#endif

template <class T> using Identity = T;
#ifdef PLAIN
#define VARIABLE(T, NAME, ...) __device__ Identity<T> NAME = __VA_ARGS__
#else
#define VARIABLE DEVICE_GLOBAL
#endif

enum Phase { SOLID, LIQUID, GAS };
struct alignas(64) Body {
    float mass;
    int steps[3];
    unsigned flags : 3;
    __device__ float get_weight() const { return 9.5f * mass; }
    __device__ int operator[](int index) const { return 100 * steps[index]; }
    __device__ int operator()(int offset) { return steps[0] += offset; }
};
struct Base { int first; };
struct Derived : Base { int second; };
struct Length {
    float metres;
    __device__ explicit operator double() const { return 1000.0 * metres; }
};
union Bits { float real; unsigned integer; };

VARIABLE(float, GAIN, 2.5f);
VARIABLE(int, COUNT, -7);
VARIABLE(unsigned char, SMALL, 200);
VARIABLE(bool, ENABLED, true);
VARIABLE(unsigned long long, WIDE, 1ull << 40);
VARIABLE(unsigned[256], BINS, {1, 2, 3, 4});
VARIABLE(short[3][5], GRID, {{1, 2}, {3, 4, 5}, {-6}});
VARIABLE(char[8], LABEL, "label");
VARIABLE(const double, SCALE, 0.125);
VARIABLE(const int[3], PRIMES, {2, 3, 5});
VARIABLE(volatile int, STOP, 3);
VARIABLE(Phase, PHASE, LIQUID);
VARIABLE(Body, BODY, {1.5f, {10, 20, 30}, 5});
VARIABLE(Derived, DERIVED, {{8}, 9});
VARIABLE(Length, LENGTH, {0.25f});
VARIABLE(Bits, BITS, {1.0f});
VARIABLE(float4, VECTOR, {1, 2, 3, 4});
VARIABLE(unsigned*, POINTER, nullptr);
namespace physics { VARIABLE(int, COUNT, 11); }

__device__ int classify(int) { return 1; }
__device__ int classify(float) { return 2; }
__device__ int classify(double) { return 3; }
__device__ int classify(unsigned char) { return 4; }
__device__ int qualify(int& value) { return 10 * value; }
__device__ int qualify(const int& value) { return 20 * value; }
__device__ int qualify(volatile int& value) { return 30 * value; }
__device__ int get_first(const Base& base) { return base.first; }
__device__ int add_count(int value = COUNT) { return value + 1; }
__device__ __noinline__ float call_out_of_line() { return GAIN; }
template <class T> __device__ double add_size(T value) { return sizeof(T) + value; }
template <class T> __device__ T get_maximum(const T& left, const T& right) { return left < right ? right : left; }
template <class T, size_t N> __device__ double get_last(T (&array)[N]) { return N + array[N - 1]; }
template <class T> __device__ void exchange(T& left, T& right) { T old = left; left = right; right = old; }
template <class T> __device__ T scale_by_gain(T value) { return value * GAIN; }
__host__ __device__ inline double measure_on_either_side() {
#ifdef __CUDA_ARCH__
    return sizeof(BINS) + BINS[1];
#else
    return sizeof(BINS);
#endif
}
struct Counter {
    int start = COUNT;
    __device__ int get_next() const { return start + physics::COUNT; }
};

// NVRTC before 13.2 takes a generic lambda for host code.
#if defined(__CUDACC_RTC__) && 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ < 1302
#define ANY_TYPE Identity<unsigned[256]>&
#else
#define ANY_TYPE auto&&
#endif

#define CASE(NAME, ...)                                                                  \
    extern "C" __global__ void case_##NAME(double* result, bool on) {                    \
        *result = [&]() -> double { (void)on; __VA_ARGS__; }();                          \
    }

CASE(conditional, return 10 * (on ? GAIN : 0))
CASE(conditional_of_two_globals, return on ? COUNT : GAIN)
CASE(conditional_as_lvalue, (on ? COUNT : physics::COUNT) += 2; return COUNT)
CASE(size_of_array, return sizeof(BINS) + BINS[0])
CASE(size_of_element, return sizeof(*BINS) + sizeof GRID[0] + GRID[1][2])
CASE(size_of_struct, return sizeof(BODY) + sizeof(BODY.steps) + BODY.mass)
CASE(alignment, return reinterpret_cast<size_t>(&BODY) % 64 + BODY.mass)
CASE(c_style_cast, return (int)GAIN)
CASE(functional_cast, return (signed char)(SMALL) + unsigned(COUNT))
CASE(static_cast_, return static_cast<long long>(GAIN * 3))
CASE(reinterpret_cast_, return reinterpret_cast<unsigned&>(GAIN))
CASE(const_cast_, return const_cast<int&>(STOP))
CASE(explicit_conversion, return static_cast<double>(LENGTH))
CASE(integer_promotion, return SMALL + SMALL + sizeof(+SMALL) + (~SMALL >> 4))
CASE(integer_division, return COUNT / 2 + COUNT % 4 + WIDE / 3)
CASE(overload_by_type, return classify(GAIN) * 1000 * GAIN + classify(COUNT) * 100 + classify(SCALE) * 10 + classify(SMALL))
CASE(overload_by_qualifier, return qualify(COUNT) + qualify(PRIMES[1]) + qualify(STOP))
CASE(math_overload, return sqrt(GAIN) + min(COUNT, 3) + fabs(SCALE))
CASE(auto_copy, auto copy = GAIN; copy += 1; return copy + GAIN + sizeof(copy))
CASE(auto_reference, auto& alias = COUNT; alias += 5; return COUNT)
CASE(auto_decay, auto pointer = BINS; return pointer[2] + sizeof(pointer))
CASE(structured_binding, auto [x, y, z, w] = VECTOR; return x + 2 * y + 3 * z + 4 * w)
CASE(template_by_value, return add_size(GAIN) + add_size(SMALL))
CASE(template_by_reference, return get_maximum(GAIN, 1.0f))
CASE(template_array_extent, return get_last(BINS) + get_last(PRIMES))
CASE(template_body, return scale_by_gain(4) + scale_by_gain(0.5))
CASE(template_swap, exchange(COUNT, physics::COUNT); return COUNT * 100 + physics::COUNT)
CASE(range_for, unsigned sum = 0; for (unsigned bin : BINS) sum += bin; return sum)
CASE(range_for_by_reference, for (auto& row : GRID) for (short& cell : row) cell *= 2; return GRID[2][0])
CASE(lambda, auto multiply = [](float value) { return value * GAIN; }; return multiply(4))
CASE(lambda_by_value, auto read = [=] { return COUNT; }; COUNT += 1; return read())
CASE(lambda_init_capture, auto read = [old = COUNT] { return old; }; COUNT += 1; return read())
CASE(generic_lambda, return [](ANY_TYPE value) { return sizeof(value) + value[3]; }(BINS))
CASE(atomic_add, int old = atomicAdd(&COUNT, 3); return old * 100 + COUNT)
CASE(atomic_on_element, atomicMax(BINS + 5, 9u); return atomicExch(&BINS[5], 1u))
CASE(atomic_on_member, atomicAdd(&BODY.mass, 0.5f); return BODY.mass)
CASE(atomic_compare_and_swap, atomicCAS(&WIDE, 1ull << 40, 77ull); return WIDE)
CASE(print, return printf("%.2f %d %d %llu %s %d %.3f\n", GAIN, COUNT, SMALL, WIDE, LABEL, STOP, SCALE))
CASE(member, BODY.steps[1] += 1; return BODY.steps[1] + VECTOR.w)
CASE(member_function, return BODY.get_weight())
CASE(member_operators, int first = BODY(4); return first + BODY[2])
CASE(member_pointer, float Body::*member = &Body::mass; return BODY.*member + (&BODY)->mass)
CASE(bit_field, BODY.flags += 4; return BODY.flags)
CASE(base_class, return get_first(DERIVED) + DERIVED.second)
CASE(union_member, return BITS.integer)
CASE(struct_copy, Body copy = BODY; copy.mass = 7; BODY = copy; return BODY.mass + copy.steps[2])
CASE(braced_assignment, VECTOR = {5, 6, 7, 8}; return VECTOR.y)
CASE(braced_initialisation, float values[] = {GAIN, 1}; return values[0] + int{COUNT})
CASE(compound_assignment, GAIN *= 3; SMALL += 100; COUNT <<= 1; return GAIN + SMALL + COUNT)
CASE(increment, int before = COUNT++; return before * 100 + --COUNT)
CASE(volatile_loop, int turns = 0; while (STOP) { STOP = STOP - 1; ++turns; } return turns)
CASE(const_value, return SCALE * PRIMES[2] * GAIN)
CASE(switch_on_enum, switch (PHASE) { case LIQUID: PHASE = GAS; return 1; default: return 2; })
CASE(boolean, return (ENABLED && !on) + 2 * !ENABLED + 4 * (ENABLED ? 1 : 0))
CASE(pointer_value, POINTER = BINS + 1; ++POINTER; return *POINTER + POINTER[1])
CASE(pointer_arithmetic, return (&GRID + 1 > &GRID) + (&GRID[2][0] - &GRID[0][0]) + 2[BINS])
CASE(address_space, return __isGlobal(&GAIN) + __ldg(&BINS[3]))
CASE(copy_bytes, unsigned bits; memcpy(&bits, &GAIN, sizeof GAIN); memset(LABEL, 'x', 2); return bits + LABEL[1])
CASE(comma, return (COUNT = 4, GAIN))
CASE(default_argument, return add_count())
CASE(default_member_initialiser, return Counter().get_next())
CASE(out_of_line_call, return call_out_of_line())
CASE(host_and_device_function, return measure_on_either_side())
CASE(shadowing, int COUNT = 1; return COUNT + ::COUNT)
CASE(using_declaration, using physics::COUNT; return COUNT)
CASE(inline_assembly, int twice; asm("add.s32 %0, %1, %1;" : "=r"(twice) : "r"(COUNT)); return twice)
