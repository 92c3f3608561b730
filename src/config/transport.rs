//! Transports by name, as `BYWAY_BTL` and `--btl` list them.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use byway_btl::DynBtl;
use byway_verbs::roce::LinkName;

use super::SettingError;

const CHOICES: &str = "sm, tcp, tcp:INTERFACE, verbs, verbs:DEVICE, verbs:udp/INTERFACE, \
    verbs:xdp/INTERFACE, verbs:vfio/PCI@IP/PREFIX, verbs:vhost/SOCKET@IP/PREFIX";

/// One entry of a list of transports. Each is a rail.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory.
    Sm,
    /// TCP, on the named interface or else on whichever reaches each peer.
    Tcp(Option<String>),
    /// The named RDMA device, or else the first that can be used. A name with a slash, such as
    /// `udp/eth0`, is a link for Byway's own RoCE engine.
    Verbs(Option<String>),
    /// A BTL that was written elsewhere, from [`Transport::external`].
    External(External),
}

/// A way to open a BTL that was written elsewhere. It equals only its own clones.
#[derive(Clone)]
pub struct External {
    name: Arc<str>,
    pub(crate) open: Arc<dyn Fn() -> Result<Box<dyn DynBtl>, byway_btl::Error> + Send + Sync>,
}

impl fmt::Debug for External {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}

impl PartialEq for External {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.open, &other.open)
    }
}

impl Eq for External {}

impl Transport {
    /// A transport of your own, written against the crate `byway-btl`. Each endpoint calls `open`
    /// once, and `name` stands for it in an error.
    pub fn external(
        name: &str,
        open: impl Fn() -> Result<Box<dyn DynBtl>, byway_btl::Error> + Send + Sync + 'static,
    ) -> Self {
        Self::External(External { name: name.into(), open: Arc::new(open) })
    }

    /// Parses a comma-separated list. `self` is always on, so it may be listed and adds nothing.
    ///
    /// ```
    /// use byway::Transport;
    ///
    /// let list = Transport::parse_list("self, sm, tcp:eth0")?;
    /// assert_eq!(list, [Transport::Sm, Transport::Tcp(Some("eth0".into()))]);
    /// # Ok::<(), byway::SettingError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If an entry is unknown or repeated, or there is none besides `self`: an empty
    /// [`Config::transports`](crate::Config::transports) would mean every transport.
    pub fn parse_list(text: &str) -> Result<Vec<Self>, SettingError> {
        let entries = text.split(',').map(str::trim);
        let mut list = Vec::new();
        for entry in entries.filter(|entry| !entry.is_empty() && !is_self(entry)) {
            let transport = entry.parse()?;
            if list.contains(&transport) {
                return Err(SettingError(format!("`{transport}` is listed twice; list it once")));
            }
            list.push(transport);
        }
        if list.is_empty() { Err(nothing_but_self()) } else { Ok(list) }
    }
}

fn is_self(entry: &str) -> bool {
    entry.trim().eq_ignore_ascii_case("self")
}

fn nothing_but_self() -> SettingError {
    SettingError(format!(
        "`self` is always on, and reaches no peer; name one or more of: {CHOICES}"
    ))
}

impl FromStr for Transport {
    type Err = SettingError;

    fn from_str(entry: &str) -> Result<Self, SettingError> {
        let unknown = || {
            let expected = format!("a transport; choose from: {CHOICES}, with commas between");
            SettingError::invalid(entry.trim(), expected)
        };
        let (kind, name) = match entry.split_once(':') {
            Some((kind, name)) => (kind, Some(name.trim().to_owned())),
            None => (entry, None),
        };
        if name.as_ref().is_some_and(|name| name.is_empty() || name.contains([' ', '\t', ','])) {
            return Err(unknown());
        }
        match (kind.trim().to_ascii_lowercase().as_str(), name) {
            ("self", None) => Err(nothing_but_self()),
            ("sm", None) => Ok(Self::Sm),
            ("tcp", interface) => Ok(Self::Tcp(interface)),
            ("verbs", Some(link)) if link.contains('/') => match link.parse::<LinkName>() {
                Ok(link) => Ok(Self::Verbs(Some(link.to_string()))),
                Err(error) => Err(SettingError(error.to_string())),
            },
            ("verbs", device) => Ok(Self::Verbs(device)),
            _ => Err(unknown()),
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, name) = match self {
            Self::Sm => ("sm", &None),
            Self::Tcp(interface) => ("tcp", interface),
            Self::Verbs(device) => ("verbs", device),
            Self::External(external) => (&*external.name, &None),
        };
        f.write_str(kind)?;
        name.iter().try_for_each(|name| write!(f, ":{name}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(text: &str) -> String {
        Transport::parse_list(text).unwrap_err().to_string()
    }

    #[test]
    fn keywords_ignore_case_and_names_keep_it() {
        let list = Transport::parse_list(" Self, SM ,TCP: enP1s0,Verbs:UDP/Eth0:1,\r").unwrap();
        let names: Vec<_> = list.iter().map(Transport::to_string).collect();
        assert_eq!(names, ["sm", "tcp:enP1s0", "verbs:udp/Eth0:1"]);
    }

    #[test]
    fn an_unknown_entry_is_named_with_the_choices() {
        for entry in ["openib", "sm:0", "tcp:", "self:x", "sm tcp", "tcp:lo sm"] {
            let message = refusal(&format!("verbs,{entry}"));
            assert!(message.contains(&format!("`{entry}`")), "{message}");
            assert!(message.contains(CHOICES), "{message}");
        }
    }

    #[test]
    fn a_list_with_nothing_but_self_does_not_become_the_defaults() {
        for text in ["self", "SELF,self", ",", ""] {
            assert!(refusal(text).contains("reaches no peer"), "{text}");
        }
    }

    #[test]
    fn a_link_for_the_engine_is_checked_when_it_is_listed() {
        assert!(refusal("verbs:vfio/0000:00:05.0").contains("add an IP address"));
    }

    #[test]
    fn a_repeated_entry_is_refused() {
        assert!(refusal("tcp:lo,sm,TCP:lo").contains("`tcp:lo` is listed twice"));
    }
}
