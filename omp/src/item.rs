//! The list items of a directive's clauses, as a compiler passes them.

use core::fmt;

use bitflags::bitflags;

use crate::Name;

bitflags! {
    /// How an item is mapped. The values are clang's.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct MapType: u64 {
        /// Copy to the device when first mapped.
        const TO = 0x1;
        /// Copy back when last unmapped.
        const FROM = 0x2;
        /// Copy whatever the reference count.
        const ALWAYS = 0x4;
        /// Drop the reference count to zero.
        const DELETE = 0x8;
        /// `base` is the address of a pointer, which is attached to the item.
        const POINTER_AND_OBJECT = 0x10;
        /// The kernel takes the item as a parameter.
        const PARAMETER = 0x20;
        /// The program wants the device address back: `use_device_ptr`, `use_device_addr`.
        const RETURN = 0x40;
        /// The region gets a copy of its own, outside the mapping table.
        const PRIVATE = 0x80;
        /// `base` is a value and not an address.
        const LITERAL = 0x100;
        /// No clause names the item.
        const IMPLICIT = 0x200;
        /// Give it device memory even under unified shared memory.
        const CLOSE = 0x400;
        /// It is an error if the item is not mapped already.
        const PRESENT = 0x1000;
        /// Count the reference where `release` and `delete` cannot reach it.
        const HOLD = 0x2000;
        /// Map nothing, but attach the pointer at `base`, of `size` bytes, to the data at `begin`.
        const ATTACH = 0x4000;
        /// With `RETURN`, give null and not the host address if the item is not mapped.
        const NULL_IF_ABSENT = 0x8000;
        /// No clause names the item. It only spans pointers that other items attach. Clang 16 to 21
        /// add such an item for the `s.a` of `map(s.a[:n])`.
        const POINTERS_ONLY = 1 << 47;
        /// The item is part of a structure that another item maps.
        const MEMBER = 1 << 48;
    }
}

/// One item of a map, motion or data-sharing clause.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Item {
    /// The address by which the program reaches the data, such as `p` for `p[2:n]`.
    pub base: usize,
    /// The first byte.
    pub begin: usize,
    /// The size in bytes. An item of size zero maps nothing, and only looks its address up.
    pub size: usize,
    /// How it is mapped.
    pub map_type: MapType,
    /// The item as it was written in the source.
    pub name: Name,
    /// The item has a mapper. The mapper's components follow it in the list, and are mapped in its
    /// place.
    pub(crate) expanded: bool,
}

/// What an item does, as its map type and size imply.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// Passes `base` to the kernel.
    Literal,
    /// Has a private copy.
    Private,
    /// Has a private copy of a pointer or a Fortran descriptor, which points to the device's data.
    PrivatePointer,
    /// Maps bytes, and holds a reference to their entry. This is the ordinary item.
    Storage,
    /// Has no bytes, and holds a reference to the mapping that its pointer matches, if any.
    ZeroLength,
    /// Has a mapper, whose components map the data. The item itself only needs the data's address.
    Lookup,
    /// Attaches a pointer to data that something else maps.
    Attach,
    /// Points a reference or pointer that a lambda has captured at the device's data.
    Capture,
}

impl Item {
    /// An item with no name.
    pub fn new(base: usize, begin: usize, size: usize, map_type: MapType) -> Self {
        Self { base, begin, size, map_type, name: Name::default(), expanded: false }
    }

    /// Whether the map type has all of `flags`.
    pub(crate) fn is(&self, flags: MapType) -> bool {
        self.map_type.contains(flags)
    }

    pub(crate) fn end(&self) -> usize {
        self.begin.saturating_add(self.size)
    }

    /// Whether a clause asks for the item's data to be mapped or unmapped.
    pub(crate) fn names_data(&self) -> bool {
        matches!(self.role(), Role::Storage | Role::ZeroLength) && !self.is(MapType::POINTERS_ONLY)
    }

    /// Whether the item has data that is copied to the host when its mapping ends.
    pub(crate) fn is_copied_back(&self) -> bool {
        self.is(MapType::FROM) && self.role() == Role::Storage
    }

    pub(crate) fn role(&self) -> Role {
        let special = MapType::LITERAL | MapType::PRIVATE | MapType::ATTACH;
        match () {
            // This is asked many times for each item, so the usual answer comes first.
            () if !self.map_type.intersects(special) && !self.expanded && self.size > 0 => {
                Role::Storage
            }
            () if self.is(MapType::LITERAL | MapType::POINTER_AND_OBJECT) => Role::Capture,
            () if self.is(MapType::LITERAL) => Role::Literal,
            () if self.is(MapType::PRIVATE | MapType::ATTACH) => Role::PrivatePointer,
            () if self.is(MapType::PRIVATE) => Role::Private,
            () if self.is(MapType::ATTACH) => Role::Attach,
            () if self.expanded => Role::Lookup,
            () => Role::ZeroLength,
        }
    }

    /// The address by which the program reaches the data, read from its pointer if it has one.
    ///
    /// # Safety
    /// If `base` is the address of a pointer, that pointer is readable.
    pub(crate) unsafe fn data_base(&self) -> usize {
        let indirect = self.map_type.intersects(MapType::POINTER_AND_OBJECT | MapType::ATTACH);
        match self.role() {
            Role::Capture => self.begin,
            // SAFETY: `base` is the address of a pointer, which the caller guarantees to be
            // readable.
            _ if indirect && self.base != 0 => unsafe {
                (self.base as *const usize).read_unaligned()
            },
            _ => self.base,
        }
    }
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({} bytes at {:#x})", self.name, self.size, self.begin)
    }
}

/// One dimension of a strided section, as clang describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dimension {
    /// The lower bound, in elements of this dimension.
    pub first: usize,
    /// How many elements.
    pub count: usize,
    /// Bytes from one chosen element to the next.
    pub stride: usize,
}
