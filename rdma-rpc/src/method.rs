//! The names of procedures.

/// What stands for a method on the wire: the 64-bit FNV-1a hash of its name.
pub(crate) type MethodId = u64;

/// A procedure, known to both sides by its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Method {
    name: &'static str,
    id: MethodId,
}

impl Method {
    /// The method of that name, such as `"kv.get"`.
    pub const fn new(name: &'static str) -> Self {
        let mut id = 0xcbf2_9ce4_8422_2325;
        let mut rest = name.as_bytes();
        while let [byte, tail @ ..] = rest {
            id = (id ^ *byte as u64).wrapping_mul(0x100_0000_01b3);
            rest = tail;
        }
        Self { name, id }
    }

    /// Its name.
    pub const fn name(&self) -> &'static str {
        self.name
    }

    pub(crate) const fn id(&self) -> MethodId {
        self.id
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_match_the_published_fnv_1a_vectors() {
        assert_eq!(Method::new("a").id(), 0xaf63_dc4c_8601_ec8c);
        assert_eq!(Method::new("foobar").id(), 0x8594_4171_f739_67e8);
    }
}
