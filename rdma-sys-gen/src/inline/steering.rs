//! Flow steering and its counters.

use core::ffi::c_int;

use libc::EOPNOTSUPP;

use super::dispatch::unsupported;
use crate::verbs::*;

forward! {
    fn ibv_create_flow(qp: *mut ibv_qp, attr: *mut ibv_flow_attr) -> *mut ibv_flow
        = extended!((*qp).context, ibv_create_flow), else unsupported();
    fn ibv_destroy_flow(flow: *mut ibv_flow) -> c_int
        = extended!((*flow).context, ibv_destroy_flow), else EOPNOTSUPP;
    fn ibv_create_flow_action_esp(context: *mut ibv_context, attr: *mut ibv_flow_action_esp_attr) -> *mut ibv_flow_action
        = extended!(context, create_flow_action_esp), else unsupported();
    fn ibv_modify_flow_action_esp(action: *mut ibv_flow_action, attr: *mut ibv_flow_action_esp_attr) -> c_int
        = extended!((*action).context, modify_flow_action_esp), else EOPNOTSUPP;
    fn ibv_destroy_flow_action(action: *mut ibv_flow_action) -> c_int
        = extended!((*action).context, destroy_flow_action), else EOPNOTSUPP;
    fn ibv_create_counters(context: *mut ibv_context, attr: *mut ibv_counters_init_attr) -> *mut ibv_counters
        = extended!(context, create_counters), else unsupported();
    fn ibv_destroy_counters(counters: *mut ibv_counters) -> c_int
        = extended!((*counters).context, destroy_counters), else EOPNOTSUPP;
    fn ibv_attach_counters_point_flow(counters: *mut ibv_counters, attr: *mut ibv_counter_attach_attr, flow: *mut ibv_flow) -> c_int
        = extended!((*counters).context, attach_counters_point_flow), else EOPNOTSUPP;
    fn ibv_read_counters(counters: *mut ibv_counters, values: *mut u64, count: u32, flags: u32) -> c_int
        = extended!((*counters).context, read_counters), else EOPNOTSUPP;
}

/// The inline `ibv_flow_label_to_udp_sport`: folds a 20-bit label into a RoCE v2 source port.
#[inline]
pub const fn ibv_flow_label_to_udp_sport(label: u32) -> u16 {
    let label = label & IB_GRH_FLOWLABEL_MASK;
    ((label ^ (label >> 14)) & 0x3fff | IB_ROCE_UDP_ENCAP_VALID_PORT_MIN) as u16
}
