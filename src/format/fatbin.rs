//! Reads a fatbin: a header, then entries of PTX or cubin, each perhaps compressed.

use std::borrow::Cow;
use std::io::Read;

use bytemuck::{Pod, Zeroable};

use super::header::Contents;
use super::{cubin, ptx};
use crate::error::{Error, ErrorKind, Result, allocate_zeroed, error, host_memory_error};
use crate::limits;

pub(super) const MAGIC: &[u8] = &0xBA55_ED50_u32.to_le_bytes();

const KIND_PTX: u16 = 1;
const KIND_CUBIN: u16 = 2;
const FLAG_LZ4: u64 = 0x2000;
const FLAG_ZSTD: u64 = 0x8000;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct FileHeader {
    magic: u32,
    version: u16,
    header_bytes: u16,
    entries_bytes: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct EntryHeader {
    kind: u16,
    version: u16,
    header_bytes: u32,
    payload_bytes: u64,
    compressed_bytes: u32,
    unused: [u32; 5],
    flags: u64,
    reserved: u64,
    decompressed_bytes: u64,
}

fn damaged_error(cause: impl std::fmt::Display) -> Error {
    error!(MalformedImage, "the fatbin is truncated or damaged: {cause}")
}

fn split(bytes: &[u8], len: u64) -> Result<(&[u8], &[u8])> {
    bytes
        .split_at_checked(len as usize)
        .ok_or_else(|| damaged_error("a length reaches past its end"))
}

fn read<T: Pod>(bytes: &[u8]) -> Result<T> {
    Ok(bytemuck::pod_read_unaligned(split(bytes, size_of::<T>() as u64)?.0))
}

fn split_entries(image: &[u8]) -> Result<Vec<(EntryHeader, &[u8])>> {
    let file: FileHeader = read(image)?;
    let (mut rest, _) = split(split(image, file.header_bytes.into())?.1, file.entries_bytes)?;
    let (mut entries, mut decompressed_bytes) = (Vec::new(), 0_usize);
    while !rest.is_empty() {
        let (header, after) = split(rest, read::<EntryHeader>(rest)?.header_bytes.into())?;
        let header: EntryHeader = read(header)?;
        let (payload, after) = split(after, header.payload_bytes)?;
        decompressed_bytes = decompressed_bytes.saturating_add(header.decompressed_bytes as usize);
        limits::check(
            "the decompressed size of the image",
            decompressed_bytes,
            limits::MAX_IMAGE_BYTES,
        )?;
        split(payload, header.compressed_bytes.into())?;
        entries.push((header, payload));
        rest = after;
    }
    Ok(entries)
}

fn is_compressed(header: &EntryHeader) -> bool {
    header.flags & (FLAG_LZ4 | FLAG_ZSTD) != 0 || header.compressed_bytes != 0
}

pub(super) fn validate(image: &[u8]) -> Result<()> {
    for (header, payload) in split_entries(image)? {
        if header.kind == KIND_CUBIN {
            match decompress(&header, payload) {
                // The driver may know the compression.
                Err(error) if error.kind() == ErrorKind::Unsupported => {}
                entry => cubin::validate(&entry?)?,
            }
        }
    }
    Ok(())
}

fn unreadable_error(cause: &str) -> Error {
    error!(
        Unsupported,
        "the fatbin {cause}, so its globals cannot be discovered; list them with Manifest::names"
    )
}

fn decompress<'a>(header: &EntryHeader, payload: &'a [u8]) -> Result<Cow<'a, [u8]>> {
    if !is_compressed(header) {
        return Ok(payload.into());
    }
    let packed = &payload[..header.compressed_bytes as usize];
    let mut plain = Vec::new();
    if header.flags & FLAG_ZSTD != 0 {
        let decoder = ruzstd::decoding::StreamingDecoder::new(packed).map_err(damaged_error)?;
        // One byte more shows an entry that is longer than it says.
        decoder.take(header.decompressed_bytes + 1).read_to_end(&mut plain).map_err(|cause| {
            match cause.kind() {
                std::io::ErrorKind::OutOfMemory => {
                    host_memory_error(header.decompressed_bytes as usize)
                }
                _ => damaged_error(cause),
            }
        })?;
    } else if header.flags & FLAG_LZ4 != 0 {
        // LZ4 cannot expand more than this, so a false header costs no memory.
        let max_len = (header.decompressed_bytes as usize).min(packed.len() * 255);
        plain = allocate_zeroed(max_len)?;
        let len = lz4_flex::block::decompress_into(packed, &mut plain).map_err(damaged_error)?;
        plain.truncate(len);
    } else {
        return Err(unreadable_error("uses an unknown compression"));
    }
    if plain.len() as u64 != header.decompressed_bytes {
        return Err(damaged_error("an entry is not as long as its header says"));
    }
    Ok(plain.into())
}

pub(super) fn find_ptx(image: &[u8]) -> Option<Cow<'_, [u8]>> {
    let mut entries = split_entries(image).ok()?.into_iter();
    let (header, payload) = entries.find(|(header, _)| header.kind == KIND_PTX)?;
    decompress(&header, payload).ok()
}

/// The driver picks one entry. If the entries differ, only the loaded module can tell.
pub(super) fn read_contents(image: &[u8]) -> Result<Contents<'static>> {
    let mut merged: Option<Contents<'static>> = None;
    for (header, payload) in split_entries(image)? {
        let visit_variables = match header.kind {
            KIND_PTX => ptx::visit_variables,
            KIND_CUBIN => cubin::visit_variables,
            _ => continue,
        };
        let entry = decompress(&header, payload)?;
        let contents = Contents::collect(|visit| visit_variables(&entry, visit))?;
        match &mut merged {
            Some(merged) => merged.merge_alternative(contents),
            None => merged = Some(contents.into_owned()),
        }
    }
    let mut merged = merged.ok_or_else(|| unreadable_error("holds neither PTX nor a cubin"))?;
    merged.remove_duplicates();
    Ok(merged)
}
