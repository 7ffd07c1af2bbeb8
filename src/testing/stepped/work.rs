//! What queued work does when it is stepped.

use std::sync::Arc;

use super::memory::{AddressSpace, Bytes, Checked};
use crate::Placement;
use crate::backend::{Piece, Symbol};
use crate::testing::Program;

pub(super) const KERNELS: [&str; 4] = ["add", "copy", "locate", "fill"];

/// One side of a copy.
#[derive(Clone)]
pub(super) enum Side {
    /// A context and an address.
    Device(usize, u64),
    /// An exposed pointer, which the library keeps valid until the copy has run.
    Host(usize),
    /// A source that was taken at the call.
    Taken(Vec<u8>),
}

#[derive(Clone)]
pub(super) enum Work {
    /// An event's marker, a wait or a stall.
    Nothing,
    Copy {
        to: Side,
        from: Side,
        len: usize,
    },
    Scatter {
        piece_count: usize,
        table: Side,
    },
    Kernel {
        module: Arc<Module>,
        kernel: usize,
        arguments: Vec<u64>,
    },
}

/// A loaded [`Program`].
pub(super) struct Module {
    /// The slots and then the variables, by number.
    symbols: Vec<Layout>,
    /// The allocation of the symbols on each device.
    pub bases: Vec<u64>,
}

struct Layout {
    name: String,
    offset: u64,
    is_slot: bool,
    size: usize,
}

impl Module {
    /// Lays a program out, and gives the bytes that each device starts with.
    pub fn lay_out(program: &Program) -> (Self, Bytes) {
        let slots = program
            .globals
            .iter()
            .map(|(name, size)| (name, true, bytemuck::bytes_of(&[0, *size as u64]).to_vec()));
        let variables = program.variables.iter().map(|(name, bytes)| (name, false, bytes.clone()));
        let (mut symbols, mut data) = (Vec::new(), Vec::new());
        for (name, is_slot, bytes) in slots.chain(variables) {
            let (offset, size) = (data.len() as u64, bytes.len());
            symbols.push(Layout { name: name.clone(), offset, is_slot, size });
            data.extend(bytes);
            data.resize((data.len() + 1).next_multiple_of(16), 0);
        }
        (Self { symbols, bases: Vec::new() }, data.into())
    }

    pub fn symbol(&self, device: usize, name: &[u8]) -> Option<Symbol> {
        let found = self.symbols.iter().find(|symbol| symbol.name.as_bytes() == name)?;
        Some(Symbol { address: self.bases.get(device)? + found.offset, size: Some(found.size) })
    }
}

/// Memory as the work of one (device, context) sees it.
pub(super) struct Device<'a> {
    pub memory: &'a mut AddressSpace,
    pub context: usize,
    pub device: usize,
}

impl Device<'_> {
    pub fn run(&mut self, work: &Work) -> Checked<()> {
        match work {
            Work::Nothing => Ok(()),
            Work::Copy { to, from, len } => {
                let bytes = self.read(from, 0, *len)?;
                match *to {
                    Side::Device(context, address) => self.memory.write(context, address, &bytes),
                    Side::Host(pointer) => {
                        let to = std::ptr::with_exposed_provenance_mut::<u8>(pointer);
                        // SAFETY: see `Side::Host`.
                        unsafe { to.copy_from(bytes.values.as_ptr(), *len) };
                        Ok(())
                    }
                    Side::Taken(_) => Err("a copy has no target".into()),
                }
            }
            Work::Scatter { piece_count, table } => (0..*piece_count).try_for_each(|index| {
                let entry = self.read(table, index * size_of::<Piece>(), size_of::<Piece>())?;
                let Piece { address, offset, len } = bytemuck::pod_read_unaligned(&entry.values);
                let bytes = self.read(table, offset as usize, len as usize)?;
                self.memory.write(self.context, address, &bytes)
            }),
            Work::Kernel { module, kernel, arguments } => self.kernel(module, *kernel, arguments),
        }
    }

    fn read(&mut self, side: &Side, offset: usize, len: usize) -> Checked<Bytes> {
        match side {
            Side::Device(context, address) => {
                self.memory.read(*context, address + offset as u64, len)
            }
            Side::Host(pointer) => {
                let from = std::ptr::with_exposed_provenance::<u8>(pointer + offset);
                // SAFETY: see `Side::Host`.
                Ok(unsafe { std::slice::from_raw_parts(from, len) }.to_vec().into())
            }
            Side::Taken(bytes) => {
                let bytes = bytes.get(offset..offset + len).ok_or("a table is too short")?;
                Ok(bytes.to_vec().into())
            }
        }
    }

    fn kernel(&mut self, module: &Module, kernel: usize, arguments: &[u64]) -> Checked<()> {
        match (KERNELS[kernel], arguments) {
            ("add", &[symbol, word, amount]) => {
                let address = self.value_of(module, symbol)? + 4 * word;
                let old: u32 = bytemuck::pod_read_unaligned(&self.load(address, 4)?);
                self.store(address, 4, old.wrapping_add(amount as u32).to_ne_bytes().into())
            }
            ("copy", &[to, to_byte, from, from_byte, len]) => {
                let (to, from) = (self.value_of(module, to)?, self.value_of(module, from)?);
                let bytes = self.load(from + from_byte, len as usize)?;
                self.store(to + to_byte, 1, bytes)
            }
            ("locate", &[to, from]) => {
                let (to, from) = (self.value_of(module, to)?, self.value_of(module, from)?);
                self.store(to, 8, from.to_ne_bytes().into())
            }
            ("fill", &[pointer, words, value]) => {
                self.memory.find(self.context, pointer, 4 * words as usize)?;
                self.store(pointer, 4, (value as u32).to_ne_bytes().repeat(words as usize))
            }
            (name, _) => Err(format!("the kernel {name} has the wrong number of arguments")),
        }
    }

    /// The address of a symbol's value.
    fn value_of(&mut self, module: &Module, number: u64) -> Checked<u64> {
        let symbol = module.symbols.get(number as usize).ok_or("a kernel's symbol is absent")?;
        let address = module.bases[self.device] + symbol.offset;
        if !symbol.is_slot {
            return Ok(address);
        }
        match bytemuck::pod_read_unaligned(&self.load(address, 8)?) {
            0 => Err(format!("a kernel meets the unfilled slot of {:?}", symbol.name)),
            value => Ok(value),
        }
    }

    fn load(&mut self, address: u64, len: usize) -> Checked<Vec<u8>> {
        self.check_reach(address, len, 1)?;
        self.memory.read_written(self.context, address, len)
    }

    fn store(&mut self, address: u64, alignment: u64, bytes: Vec<u8>) -> Checked<()> {
        self.check_reach(address, bytes.len(), alignment)?;
        self.memory.write(self.context, address, &bytes.into())
    }

    fn check_reach(&mut self, address: u64, len: usize, alignment: u64) -> Checked<()> {
        let owner = self.memory.find(self.context, address, len)?.0.owner;
        if owner.device != self.device && owner.placement.is_none_or(|at| at == Placement::Device) {
            return Err(format!("a kernel reaches {address:#x}, which is on another device"));
        }
        if len > 0 && !address.is_multiple_of(alignment) {
            return Err(format!("a kernel uses {address:#x}, which is not aligned"));
        }
        Ok(())
    }
}
