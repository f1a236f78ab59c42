//! One end of a connection: a context with a PD, a CQ, a QP and a registered buffer.

mod requests;
mod waiting;

use std::ptr::null_mut;
use std::time::Duration;

use rdma_sys_gen::*;

pub use self::requests::*;
pub use self::waiting::wait_for;

pub const PATIENCE: Duration = Duration::from_secs(30);
pub const ALL_ACCESS: u32 = IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS | IBV_ACCESS_MW_BIND;
pub const REMOTE_ACCESS: u32 =
    IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
pub const QKEY: u32 = 0x1234;

/// Calls a control-path verb, of the software device unless a table is named.
macro_rules! verb {
    ($name:ident($($argument:expr),*)) => { verb!(rdma_soft::verbs() => $name($($argument),*)) };
    ($verbs:expr => $name:ident($($argument:expr),*)) => {{
        #[allow(unused_unsafe, reason = "some callers are in a block already")]
        unsafe { $verbs.$name($($argument),*) }.unwrap()
    }};
}
pub(crate) use verb;

#[derive(Clone, Copy)]
pub struct Options {
    pub verbs: &'static Verbs,
    pub profile: &'static str,
    pub transport: ibv_qp_type,
    pub bytes: usize,
    pub depth: u32,
    pub cqe: i32,
    pub rnr_retry: u8,
    pub timeout: u8,
    pub srq: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            verbs: rdma_soft::verbs(),
            profile: "default",
            transport: IBV_QPT_RC,
            bytes: 8192,
            depth: 16,
            cqe: 256,
            rnr_retry: 0,
            timeout: 14,
            srq: false,
        }
    }
}

pub struct End {
    pub context: *mut ibv_context,
    pub pd: *mut ibv_pd,
    pub channel: *mut ibv_comp_channel,
    pub cq: *mut ibv_cq,
    pub srq: *mut ibv_srq,
    pub qp: *mut ibv_qp,
    pub mr: *mut ibv_mr,
    memory: *mut [u64],
    pub options: Options,
}

// Verbs may be called from any thread.
unsafe impl Sync for End {}

pub fn pair(options: Options) -> (End, End) {
    let (a, b) = (End::new(options), End::new(options));
    a.connect(b.qp_num());
    b.connect(a.qp_num());
    (a, b)
}

pub fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8 + 1).collect()
}

pub fn errno() -> i32 {
    std::io::Error::last_os_error().raw_os_error().unwrap()
}

impl End {
    pub fn new(options: Options) -> Self {
        let list = verb!(options.verbs => ibv_get_device_list(null_mut()));
        let context = rdma_soft::with_profile(
            options.profile,
            || verb!(options.verbs => ibv_open_device(*list)),
        );
        verb!(options.verbs => ibv_free_device_list(list));
        let pd = verb!(options.verbs => ibv_alloc_pd(context));
        let channel = verb!(options.verbs => ibv_create_comp_channel(context));
        let cq =
            verb!(options.verbs => ibv_create_cq(context, options.cqe, null_mut(), channel, 0));
        let memory = Box::into_raw(vec![0u64; options.bytes.div_ceil(8)].into_boxed_slice());
        let mr = verb!(options.verbs => reg_mr(pd, memory.cast(), options.bytes, ALL_ACCESS));
        assert!(!mr.is_null(), "{}", std::io::Error::last_os_error());
        let mut srq_init = ibv_srq_init_attr::default();
        srq_init.attr.max_wr = options.depth;
        let srq = if options.srq {
            verb!(options.verbs => ibv_create_srq(pd, &mut srq_init))
        } else {
            null_mut()
        };
        let mut end = Self {
            context,
            pd,
            channel,
            cq,
            srq,
            qp: null_mut(),
            mr,
            memory,
            options,
        };
        end.qp = verb!(options.verbs => ibv_create_qp(pd, &mut end.qp_init()));
        assert!(!end.qp.is_null());
        end
    }

    pub fn qp_init(&self) -> ibv_qp_init_attr {
        let depth = self.options.depth;
        ibv_qp_init_attr {
            send_cq: self.cq,
            recv_cq: self.cq,
            srq: self.srq,
            cap: ibv_qp_cap {
                max_send_wr: depth,
                max_recv_wr: depth,
                max_send_sge: 2,
                max_recv_sge: 2,
                max_inline_data: 48,
            },
            qp_type: self.options.transport,
            ..Default::default()
        }
    }

    pub fn faults(&self) -> rdma_soft::Faults {
        rdma_soft::Faults::of(self.context).unwrap()
    }

    pub fn qp_num(&self) -> u32 {
        unsafe { (*self.qp).qp_num }
    }

    pub fn route(&self) -> ibv_ah_attr {
        let (mut device, mut port) = (ibv_device_attr::default(), ibv_port_attr::default());
        verb!(self.options.verbs => ibv_query_device(self.context, &mut device));
        verb!(self.options.verbs => query_port(self.context, device.phys_port_cnt, &mut port));
        let mut entry = ibv_gid_entry::default();
        // The second GID, as the first is link-local.
        let index = (0..8)
            .filter(|&index| {
                verb!(self.options.verbs => query_gid_ex(self.context, 1, index, &mut entry)) == 0
            })
            .nth(1)
            .unwrap();
        let grh = ibv_global_route {
            dgid: entry.gid,
            sgid_index: index as u8,
            hop_limit: 1,
            ..Default::default()
        };
        ibv_ah_attr {
            grh,
            dlid: port.lid,
            is_global: 1,
            port_num: device.phys_port_cnt,
            ..Default::default()
        }
    }

    /// The attributes and the mask of one step towards RTS.
    pub fn step(&self, qp_state: ibv_qp_state, dest_qp_num: u32) -> (ibv_qp_attr, u32) {
        let ah_attr = self.route();
        let attr = ibv_qp_attr {
            qp_state,
            dest_qp_num,
            ah_attr,
            port_num: ah_attr.port_num,
            qp_access_flags: REMOTE_ACCESS,
            qkey: QKEY,
            path_mtu: IBV_MTU_1024,
            max_rd_atomic: 2,
            max_dest_rd_atomic: 2,
            min_rnr_timer: 12,
            timeout: self.options.timeout,
            retry_cnt: 1,
            rnr_retry: self.options.rnr_retry,
            ..Default::default()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        let mask = match (qp_state, self.options.transport) {
            (IBV_QPS_INIT, IBV_QPT_UD) => IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY,
            (IBV_QPS_INIT, _) => IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
            (IBV_QPS_RTR, IBV_QPT_UC) => path,
            (IBV_QPS_RTR, IBV_QPT_RC) => path | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
            (IBV_QPS_RTS, IBV_QPT_RC) => {
                IBV_QP_SQ_PSN
                    | IBV_QP_TIMEOUT
                    | IBV_QP_RETRY_CNT
                    | IBV_QP_RNR_RETRY
                    | IBV_QP_MAX_QP_RD_ATOMIC
            }
            (IBV_QPS_RTS, _) => IBV_QP_SQ_PSN,
            _ => 0,
        };
        (attr, mask | IBV_QP_STATE)
    }

    pub fn modify(&self, (mut attr, mask): (ibv_qp_attr, u32)) -> i32 {
        verb!(self.options.verbs => ibv_modify_qp(self.qp, &mut attr, mask as i32))
    }

    pub fn connect(&self, peer: u32) {
        for state in [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS] {
            assert_eq!(self.modify(self.step(state, peer)), 0);
        }
    }

    pub fn state(&self) -> ibv_qp_state {
        let (mut attr, mut init) = Default::default();
        verb!(self.options.verbs => ibv_query_qp(
            self.qp,
            &mut attr,
            IBV_QP_STATE as i32,
            &mut init
        ));
        attr.qp_state
    }

    pub fn address(&self, offset: usize) -> u64 {
        (self.memory.expose_provenance() + offset) as u64
    }

    pub fn key(&self) -> u32 {
        unsafe { (*self.mr).rkey }
    }

    pub fn sge(&self, offset: usize, length: usize) -> ibv_sge {
        ibv_sge {
            addr: self.address(offset),
            length: length as u32,
            lkey: self.key(),
        }
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.options.bytes);
        unsafe {
            self.memory
                .cast::<u8>()
                .add(offset)
                .copy_from(bytes.as_ptr(), bytes.len())
        };
    }

    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        assert!(offset + len <= self.options.bytes);
        unsafe { std::slice::from_raw_parts(self.memory.cast::<u8>().add(offset), len) }.to_vec()
    }

    pub fn try_post(&self, mut wr: ibv_send_wr, list: &[ibv_sge]) -> i32 {
        (wr.sg_list, wr.num_sge) = (list.as_ptr().cast_mut(), list.len() as i32);
        unsafe { ibv_post_send(self.qp, &mut wr, &mut null_mut()) }
    }

    pub fn post(&self, wr: ibv_send_wr, list: &[ibv_sge]) {
        assert_eq!(self.try_post(wr, list), 0);
    }

    /// Posts a signaled request and gives its status.
    pub fn run(&self, wr: ibv_send_wr, list: &[ibv_sge]) -> ibv_wc_status {
        self.post(wr, list);
        self.next().status
    }

    pub fn try_receive(&self, wr_id: u64, list: &[ibv_sge]) -> i32 {
        let mut wr = ibv_recv_wr {
            wr_id,
            next: null_mut(),
            sg_list: list.as_ptr().cast_mut(),
            num_sge: list.len() as i32,
        };
        match self.options.srq {
            true => unsafe { ibv_post_srq_recv(self.srq, &mut wr, &mut null_mut()) },
            false => unsafe { ibv_post_recv(self.qp, &mut wr, &mut null_mut()) },
        }
    }

    pub fn receive(&self, wr_id: u64, list: &[ibv_sge]) {
        assert_eq!(self.try_receive(wr_id, list), 0);
    }
}

impl Drop for End {
    fn drop(&mut self) {
        let failures = [
            if self.qp.is_null() {
                0
            } else {
                verb!(self.options.verbs => ibv_destroy_qp(self.qp))
            },
            if self.srq.is_null() {
                0
            } else {
                verb!(self.options.verbs => ibv_destroy_srq(self.srq))
            },
            verb!(self.options.verbs => ibv_dereg_mr(self.mr)),
            verb!(self.options.verbs => ibv_destroy_cq(self.cq)),
            verb!(self.options.verbs => ibv_destroy_comp_channel(self.channel)),
            verb!(self.options.verbs => ibv_dealloc_pd(self.pd)),
            verb!(self.options.verbs => ibv_close_device(self.context)),
        ];
        drop(unsafe { Box::from_raw(self.memory) });
        assert!(
            std::thread::panicking() || failures == [0; 7],
            "{failures:?}"
        );
    }
}
