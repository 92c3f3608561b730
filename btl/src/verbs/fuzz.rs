//! The harness for what one SEND carries.

use super::credits::Credits;
use super::frame::{self, SHORT_HEADER};
use crate::MAX_HEADER;
use crate::testing::fuzz::{Result, Unstructured, edgy, some_bytes, sometimes_mangle};

fn append(bytes: &mut Vec<u8>, header: &[u8], payload: &[u8]) {
    let start = bytes.len();
    bytes.resize(start + frame::size(header.len(), payload.len()), 0);
    frame::write(&mut bytes[start..], header).copy_from_slice(payload);
}

/// The frames of `verbs`, whose fragments must add up to them again, and the credits that they return.
pub fn verbs_frames(input: &mut Unstructured) -> Result<usize> {
    let mut bytes = Vec::new();
    for _ in 0..input.int_in_range(0..=8)? {
        let is_short = input.arbitrary()?;
        let header =
            vec![1; if is_short { SHORT_HEADER } else { input.int_in_range(1..=MAX_HEADER)? }];
        append(&mut bytes, &header, some_bytes(input, 16)?);
    }
    sometimes_mangle(input, 2, &mut bytes)?;
    let (mut again, mut delivered) = (Vec::new(), 0);
    let outcome = frame::read(&bytes, |header, payload| {
        assert!((1..=MAX_HEADER).contains(&header.len()));
        append(&mut again, header, payload);
        delivered += 1;
    });
    assert!(bytes.starts_with(&again) && outcome.is_ok() == (again == bytes));
    if let (start, 0) = frame::shorten(&bytes) {
        let (header, payload) = bytes[start..].split_at(SHORT_HEADER);
        let mut alone = Vec::new();
        append(&mut alone, header, payload);
        assert!(alone == bytes && delivered == 1);
    }

    let (mut credits, window, mut unreturned) = (Credits::granting(4), edgy(input)? as u32, 0);
    let mut unanswered = 0;
    credits.open(window);
    while !input.is_empty() {
        if credits.can_send() && input.arbitrary()? {
            credits.spend();
            assert_eq!(credits.repay(), std::mem::take(&mut unanswered));
            unreturned += 1;
        }
        let returned = if input.arbitrary()? { edgy(input)? as u32 } else { 0 };
        if credits.take_back(returned).is_ok() {
            unreturned -= i64::from(returned);
        }
        if input.arbitrary()? {
            unanswered += 1;
            assert_eq!(credits.count_frame().is_ok(), unanswered <= 4);
        }
        assert!((0..=window.into()).contains(&unreturned));
    }
    Ok(delivered)
}
