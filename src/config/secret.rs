//! A secret from a phrase in a file, which unlike a variable can be kept from other users.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use unicode_normalization::UnicodeNormalization;

use super::SettingError;
use crate::Secret;

/// Far more than any phrase. Without it, `/dev/urandom` would be read for ever.
const MAX_BYTES: u64 = 64 << 10;

/// Reads the [secret](crate::Config::secret) that the phrase in a text file stands for.
///
/// Whichever editor saved the file, the secret is the same: a byte order mark, the kind of line
/// ending, and white space around the phrase or at the end of a line make no difference. Nor
/// does the way that an accent or a space is encoded, as the phrase is normalised to NFKC.
///
/// # Errors
///
/// If the file cannot be read, or is blank, not text, or longer than 64 KiB.
pub fn read_secret(path: impl AsRef<Path>) -> Result<Secret, SettingError> {
    let path = path.as_ref();
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot be read: {error}"))
        .and_then(|_| phrase_in(&bytes).map_err(String::from))
        .map(|phrase| Secret::from_phrase(phrase.as_bytes()))
        .map_err(|fault| {
            let remedy = "name a file that holds a phrase, such as `openssl rand -hex 32` prints";
            SettingError(format!("the secret file `{}` {fault}; {remedy}", path.display()))
        })
}

/// The secret that [`read_secret`] would give for a file of this text.
///
/// # Errors
///
/// If the phrase is blank, not text, or longer than 64 KiB.
pub fn secret_from_text(text: impl AsRef<[u8]>) -> Result<Secret, SettingError> {
    phrase_in(text.as_ref())
        .map(|phrase| Secret::from_phrase(phrase.as_bytes()))
        .map_err(|fault| SettingError(format!("the secret phrase {fault}")))
}

fn phrase_in(bytes: &[u8]) -> Result<String, &'static str> {
    if bytes.len() as u64 > MAX_BYTES {
        return Err("is longer than 64 KiB");
    }
    // Replacing what does not decode would give different files the same secret.
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed || text.contains('\0') {
        return Err("is not UTF-8 text");
    }
    let text = text.nfkc().collect::<String>().replace("\r\n", "\n");
    let lines: Vec<_> = text.trim().split(['\n', '\r']).map(str::trim_end).collect();
    if lines == [""] { Err("is empty") } else { Ok(lines.join("\n")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Result<Secret, SettingError> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        read_secret(&file)
    }

    #[test]
    fn the_way_a_file_was_saved_does_not_change_its_secret() {
        let secret = Ok(Secret::from_phrase(b"Open\nsesame"));
        for text in [
            "Open\nsesame",
            "Open \rsesame\r",
            "\u{feff}Open\r\nsesame\r\n",
            "\nOpen \t\nsesame  \n\n",
        ] {
            assert_eq!(read(text.as_bytes()), secret, "{text:?}");
        }
        let utf16 = "\u{feff}Open\r\nsesame\r\n".encode_utf16().flat_map(u16::to_le_bytes);
        assert_eq!(read(&utf16.collect::<Vec<_>>()), secret);
        assert_ne!(read(b"open\nsesame"), secret);
    }

    #[test]
    fn phrases_that_differ_only_in_their_unicode_form_are_one_secret() {
        let secret = Secret::from_phrase("s\u{e9}same ouvre".as_bytes());
        assert_eq!(read("se\u{301}same\u{a0}ouvre".as_bytes()), Ok(secret));
    }

    #[test]
    fn a_file_without_a_phrase_is_refused_with_the_reason() {
        let cases = [
            (read(b""), "is empty"),
            (read("\u{feff} \r\n".as_bytes()), "is empty"),
            (read(b"\x80\x81"), "is not UTF-8 text"),
            (read_secret("/dev/zero"), "is longer than 64 KiB"),
            (read_secret("/no/such/file"), "`/no/such/file` cannot be read: No such file"),
        ];
        for (outcome, reason) in cases {
            let message = outcome.unwrap_err().to_string();
            assert!(message.contains(reason), "{message}");
        }
    }
}
