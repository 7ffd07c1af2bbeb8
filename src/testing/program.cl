// The kernels of a test program. `value_of_` is generated, with the program's symbols.

kernel void add(uint symbol, uint word, uint amount) {
    atomic_add((global uint*)value_of_(symbol) + word, amount);
}

kernel void copy(uint to, uint to_byte, uint from, uint from_byte, uint len) {
    global uchar* target = value_of_(to) + to_byte;
    global uchar* source = value_of_(from) + from_byte;
    for (uint at = 0; at < len; at++) target[at] = source[at];
}

kernel void locate(uint to, uint from) {
    *(global ulong*)value_of_(to) = (ulong)value_of_(from);
}

kernel void fill(global uint* pointer, uint words, uint value) {
    for (uint at = 0; at < words; at++) pointer[at] = value;
}
