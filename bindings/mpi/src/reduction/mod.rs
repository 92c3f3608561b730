//! What an `MPI_Op` names: a [predefined](Operator) reduction, or a [function](UserFunction) of the program's.

mod numbers;
mod predefined;
mod user;

use std::sync::Mutex;

use byway_pml::Combiner;
use byway_process::lock;

pub use self::predefined::Operator;
pub use self::user::{UserFunction, UserReduction};
use crate::abi::*;
use crate::datatype::Datatype;
use crate::error::{Result, fail};
use crate::handle::{Object, Ref, table};

pub enum Reduction {
    Predefined(Operator),
    User { function: Mutex<UserFunction>, is_commutative: bool },
}

impl Object for Reduction {
    type Handle = MPI_Op;
    table!(Reduction);

    fn predefined(handle: MPI_Op) -> Option<Self> {
        Operator::of(handle).map(Self::Predefined)
    }
}

impl Reduction {
    /// How the core is to combine a datatype's packed bytes, and who does that if it is left to the caller.
    pub fn on(&self, datatype: Ref<Datatype>) -> Result<(Combiner, Option<UserReduction>)> {
        match (self, datatype.element()) {
            (Self::Predefined(operator), Some(element)) => Ok((operator.combiner(element)?, None)),
            (&Self::Predefined(operator), None) => {
                let name = operator.name();
                fail!(MPI_ERR_OP, "{name} needs a datatype that is made of one predefined type")
            }
            (Self::User { function, .. }, _) => {
                let user = UserReduction::new(lock(function).clone(), datatype);
                Ok((user.combiner(), Some(user)))
            }
        }
    }
}
