//! Attributes: the values that a program caches on communicators, datatypes and windows.
//!
//! The three kinds of handle are passed alike, so everything here but the faces treats each as an `MPI_Comm`.

use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use byway_process::lock;

use crate::abi::*;
use crate::arguments::{Address, Out};
use crate::error::{Error, Result, require};
use crate::handle::{Kept, Object, Ref, publish, table};

type Pointer = *mut c_void;
type AnyCopy = CopyFunction<MPI_Comm>;
type AnyDelete = DeleteFunction<MPI_Comm>;

/// How MPICH's Fortran and C++ libraries have a key's functions called.
pub type CopyProxy = unsafe extern "C" fn(
    AnyCopy,
    MPI_Comm,
    c_int,
    Pointer,
    Form,
    Pointer,
    *mut Pointer,
    *mut c_int,
) -> c_int;
pub type DeleteProxy =
    unsafe extern "C" fn(AnyDelete, MPI_Comm, c_int, Form, Pointer, Pointer) -> c_int;

/// What the language that sets or gets an attribute takes it to be. The values are those of MPICH's `MPIR_Attr_type`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Form(pub c_int);

impl Form {
    /// C's. Any other is one of Fortran's integers.
    pub const POINTER: Self = Self(0);
}

/// An attribute key, and the functions that come with it.
pub struct Keyval {
    /// That of the handles that it is for.
    noun: &'static str,
    copy: Option<AnyCopy>,
    delete: Option<AnyDelete>,
    state: Address,
    pub proxies: OnceLock<(CopyProxy, DeleteProxy)>,
}

impl Object for Keyval {
    type Handle = KeyvalHandle;
    table!(Keyval);
}

/// `MPI_DUP_FN` and its kin.
#[cfg_attr(not(standard_abi), unsafe(export_name = "MPIR_Dup_fn"))]
unsafe extern "C" fn duplicate(
    _: MPI_Comm,
    _: c_int,
    _: Pointer,
    value: Pointer,
    copy: Pointer,
    flag: *mut c_int,
) -> c_int {
    // SAFETY: a copy function is given places for a value and a flag.
    unsafe { (*copy.cast(), *flag) = (value, 1) };
    MPI_SUCCESS
}

impl Keyval {
    pub fn create<H: Handle>(
        copy: Option<CopyFunction<H>>,
        delete: Option<DeleteFunction<H>>,
        state: Address,
    ) -> Result<c_int> {
        const { assert!(size_of::<H>() == size_of::<MPI_Comm>()) };
        // SAFETY: only the type of the handle differs, and both are the same integer.
        let (copy, delete) = unsafe {
            (
                std::mem::transmute::<Option<CopyFunction<H>>, Option<AnyCopy>>(copy),
                std::mem::transmute::<Option<DeleteFunction<H>>, Option<AnyDelete>>(delete),
            )
        };
        // In the standard's interface, `MPI_DUP_FN` is 1.
        let copy = copy.map(|it| if it as usize == 1 { duplicate } else { it });
        let keyval = Self { noun: H::NOUN, copy, delete, state, proxies: OnceLock::new() };
        Ok(publish(keyval)?.bits().cast_signed())
    }

    /// The key of a number, which must be for handles with this noun. It outlives being freed while attributes have it.
    pub fn find<'a>(number: c_int, noun: &'static str) -> Result<Ref<'a, Self>> {
        let keyval = Ref::<Self>::named(Handle::from_bits(number.cast_unsigned()), &"keyval")?;
        let own = keyval.noun;
        require!(own == noun, MPI_ERR_KEYVAL, "the attribute key is for a {own}, not a {noun}");
        Ok(keyval)
    }
}

struct Attribute {
    keyval: Kept<Keyval>,
    /// A pointer, or one of Fortran's integers.
    value: usize,
    form: Form,
    /// Its delete function is running.
    is_going: AtomicBool,
}

impl Attribute {
    fn new(keyval: Kept<Keyval>, value: Pointer, form: Form) -> Arc<Self> {
        Arc::new(Self { keyval, value: value.expose_provenance(), form, is_going: false.into() })
    }

    fn number(&self) -> c_int {
        self.keyval.handle().bits().cast_signed()
    }

    fn stored(&self) -> Pointer {
        std::ptr::with_exposed_provenance_mut(self.value)
    }

    /// Its value for a language. C is given the address of an integer that Fortran has set.
    fn value(&self, form: Form) -> Pointer {
        match form == Form::POINTER && self.form != form {
            true => (&raw const self.value).cast_mut().cast(),
            false => self.stored(),
        }
    }

    fn copy(&self, owner: MPI_Comm) -> Result<Option<Arc<Self>>> {
        let Some(copy) = self.keyval.copy else { return Ok(None) };
        let (key, state) = (self.number(), self.keyval.state.get());
        let (mut value, mut flag) = (Pointer::default(), 0);
        // SAFETY: the program has given the functions for this, with this state.
        let code = unsafe {
            match self.keyval.proxies.get() {
                Some((proxy, _)) => {
                    proxy(copy, owner, key, state, self.form, self.stored(), &mut value, &mut flag)
                }
                None => copy(
                    owner,
                    key,
                    state,
                    self.value(Form::POINTER),
                    (&raw mut value).cast(),
                    &mut flag,
                ),
            }
        };
        Error::check_callback(code, "attribute copy")?;
        // A C function that has kept the address of Fortran's integer means the integer.
        let is_same = value == self.value(Form::POINTER);
        let value = if is_same { self.stored() } else { value };
        let form =
            if is_same || self.keyval.proxies.get().is_some() { self.form } else { Form::POINTER };
        Ok((flag != 0).then(|| Self::new(self.keyval.clone(), value, form)))
    }

    /// Runs its delete function, unless that is running already.
    fn delete(&self, owner: MPI_Comm) -> Result {
        let Some(delete) = self.keyval.delete else { return Ok(()) };
        if self.is_going.swap(true, Ordering::Relaxed) {
            return Ok(());
        }
        let (key, state) = (self.number(), self.keyval.state.get());
        // SAFETY: as above.
        let code = unsafe {
            match self.keyval.proxies.get() {
                Some((_, proxy)) => proxy(delete, owner, key, self.form, self.stored(), state),
                None => delete(owner, key, self.value(Form::POINTER), state),
            }
        };
        self.is_going.store(code == MPI_SUCCESS, Ordering::Relaxed);
        Error::check_callback(code, "attribute delete")
    }
}

/// The attributes of an object whose handles are `H`, oldest first. No lock is held while a key's functions run.
pub struct Attributes<H>(Mutex<Vec<Arc<Attribute>>>, PhantomData<H>);

impl<H> Default for Attributes<H> {
    fn default() -> Self {
        Self(Mutex::default(), PhantomData)
    }
}

impl<H: Handle> Attributes<H> {
    fn find(&self, number: c_int) -> Result<Option<Arc<Attribute>>> {
        Keyval::find(number, H::NOUN)?;
        Ok(lock(&self.0).iter().find(|it| it.number() == number).cloned())
    }

    /// An attribute whose delete function fails stays.
    fn remove(&self, owner: H, attribute: &Arc<Attribute>) -> Result {
        attribute.delete(MPI_Comm::new(owner.bits()))?;
        lock(&self.0).retain(|it| !Arc::ptr_eq(it, attribute));
        Ok(())
    }

    /// Serves `MPI_Comm_get_attr` and its kin, for a key that is not predefined.
    pub fn get(&self, number: c_int, value: Out<Pointer>, flag: Out<c_int>) -> Result {
        give(self.value(number, Form::POINTER)?, value, flag)
    }

    pub fn value(&self, number: c_int, form: Form) -> Result<Option<Pointer>> {
        Ok(self.find(number)?.map(|it| it.value(form)))
    }

    pub fn set(&self, owner: H, number: c_int, value: Address) -> Result {
        self.set_as(owner, number, value, Form::POINTER)
    }

    pub fn set_as(&self, owner: H, number: c_int, value: Address, form: Form) -> Result {
        let keyval = Keyval::find(number, H::NOUN)?.keep();
        self.delete(owner, number)?;
        // The delete function, or another thread, may have set it meanwhile.
        let mut attributes = lock(&self.0);
        attributes.retain(|it| it.number() != number);
        attributes.push(Attribute::new(keyval, value.get(), form));
        Ok(())
    }

    pub fn delete(&self, owner: H, number: c_int) -> Result {
        self.find(number)?.map_or(Ok(()), |it| self.remove(owner, &it))
    }

    /// Gives a duplicate its attributes. If that fails, the caller should [delete](Self::delete_all) those that it has.
    pub fn copy_to(&self, old: H, new: &Self) -> Result {
        let attributes = lock(&self.0).clone();
        for attribute in attributes {
            let copy = attribute.copy(MPI_Comm::new(old.bits()))?;
            lock(&new.0).extend(copy);
        }
        Ok(())
    }

    /// Deletes them, newest first, until a delete function fails.
    pub fn delete_all(&self, owner: H) -> Result {
        let newest = || lock(&self.0).last().cloned();
        std::iter::from_fn(newest).try_for_each(|it| self.remove(owner, &it))
    }
}

/// Tells the program whether an attribute is there, and what it is.
pub fn give(found: Option<Pointer>, value: Out<Pointer>, flag: Out<c_int>) -> Result {
    found.inspect(|&it| value.set(it));
    flag.give(found.is_some())
}
