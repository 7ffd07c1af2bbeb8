// One work-group copies each piece of a scatter table.
typedef struct {
    ulong address;
    uint offset;
    uint len;
} piece;

kernel void scatter(global const piece* table) {
    piece mine = table[get_group_id(0)];
    global const uchar* from = (global const uchar*)table + mine.offset;
    global uchar* to = (global uchar*)mine.address;
    for (uint at = get_local_id(0); at < mine.len; at += get_local_size(0))
        to[at] = from[at];
}
