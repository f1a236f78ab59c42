//! The limits and features of the device.

/// What the device offers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Profile {
    pub windows: bool,
    pub srq: bool,
    pub atomics: bool,
    /// Destroying or resetting a QP removes its unpolled completions.
    pub purge: bool,
    pub infiniband: bool,
    /// Only the last port is up.
    pub ports: u8,
    /// The first GID slot that is filled.
    pub first_gid: u32,
    pub max_inline: u32,
    pub max_sge: u32,
    pub max_sge_rd: u32,
    pub max_wr: u32,
    pub max_cqe: u32,
    pub max_message: u32,
    pub max_rd_atomic: u8,
}

impl Profile {
    pub const DEFAULT: Self = Self {
        windows: true,
        srq: true,
        atomics: true,
        purge: false,
        infiniband: false,
        ports: 1,
        first_gid: 0,
        max_inline: 1024,
        max_sge: 32,
        max_sge_rd: 32,
        max_wr: 1 << 15,
        max_cqe: (1 << 22) - 1,
        max_message: 1 << 31,
        max_rd_atomic: 16,
    };

    pub fn has_port(&self, port: u32) -> bool {
        (1..=u32::from(self.ports)).contains(&port)
    }
}
