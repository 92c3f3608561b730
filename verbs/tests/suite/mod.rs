//! What every provider must do. A test that needs a feature which the device lacks checks that it
//! is refused.

pub mod failures;
pub mod messages;
pub mod objects;
pub mod one_sided;
pub mod rig;

/// Makes a test of each behaviour, with these attributes, on the devices that `$open` gives.
macro_rules! instantiate {
    ($(#[$attribute:meta])* on $open:expr) => {
        $crate::suite::instantiate! {
            @each [$(#[$attribute])*] $open;
            messages::a_send_fills_the_oldest_receive,
            messages::an_empty_send_carries_its_immediate,
            messages::inline_data_is_gathered_and_free_after_the_post,
            messages::lists_are_gathered_and_scattered,
            messages::a_chain_runs_in_order_and_completes_where_signalled,
            messages::a_send_waits_for_a_late_receive,
            messages::a_shared_queue_serves_several_queue_pairs,
            messages::a_receive_chain_is_reused_at_any_length,
            messages::a_completion_queue_grows_and_loses_nothing,
            messages::an_armed_queue_notifies_once,
            messages::only_a_solicited_message_wakes_a_solicited_sleeper,
            messages::a_sleeper_is_woken_by_its_own_request,
            one_sided::a_write_and_a_read_need_no_call_by_the_target,
            one_sided::a_write_with_an_immediate_completes_a_receive,
            one_sided::a_fenced_write_carries_what_a_read_fetched,
            one_sided::atomics_return_the_old_value,
            one_sided::foreign_memory_is_used_in_place,
            failures::a_write_past_the_region_fails_and_changes_nothing,
            failures::each_remote_right_is_separate,
            failures::a_revoked_remote_key_fails,
            failures::an_entry_that_outlives_its_region_fails,
            failures::a_read_needs_the_right_to_write_locally,
            failures::a_short_receive_fails_both_ends,
            failures::aborting_flushes_every_request,
            failures::a_destroyed_peer_exceeds_the_retries,
            failures::a_full_send_queue_refuses_more,
            objects::oversized_requests_are_refused_before_the_device,
            objects::sizes_beyond_the_device_name_its_limit,
            objects::the_inline_limit_can_be_had,
            objects::a_region_is_zeroed_aligned_and_bounded,
            objects::a_queue_pair_connects_once_and_sends_only_then,
            objects::objects_outlive_their_parents_and_cross_threads,
            objects::an_idle_device_has_no_event,
        }
    };
    (@each $attributes:tt $open:expr; $($module:ident::$name:ident,)*) => {
        $($crate::suite::instantiate!(@one $attributes $open; $module::$name);)*
    };
    (@one [$($attribute:tt)*] $open:expr; $module:ident::$name:ident) => {
        #[test]
        $($attribute)*
        fn $name() {
            $crate::suite::$module::$name(&$open);
        }
    };
}
pub(crate) use instantiate;
