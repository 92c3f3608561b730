//! The controller apart from its rings: reset, link, interrupts, statistics and stopping.
//!
//! Nothing here relies on a register's value after a reset if an earlier driver may have changed
//! it, because QEMU 7.2's reset restores only the MAC address.

use std::thread::sleep;
use std::time::{Duration, Instant};

use super::registers::*;
use crate::error::Fault;
use crate::pci::{Function, Registers};
use crate::{Mac, Result};

/// How long any one step may take. The slowest, reading the NVM, takes about 10 ms.
const PATIENCE: Duration = Duration::from_millis(500);

// The PHY's control register.
const PHY_RESTART_NEGOTIATION: u16 = 1 << 9;
const PHY_POWER_DOWN: u16 = 1 << 11;
const PHY_NEGOTIATE: u16 = 1 << 12;

/// An 82574, which stops when this is dropped.
pub struct Device<F: Function> {
    // Dropped first, because a mapped bank holds the function open.
    pub registers: F::Bar,
    pub function: F,
}

impl<F: Function> Device<F> {
    /// Takes the device from whatever state it was left in to idle, with its link coming up.
    pub fn reset(mut function: F) -> Result<Self> {
        // SAFETY: we own the function, and the registers never leave this driver.
        let registers = unsafe { function.map_bar(BAR) }?;
        if registers.size() < BAR_LEN {
            return Err(Fault("too small a bank of registers").of(function.name()));
        }
        let device = Self { registers, function };
        device.status()?;
        if let Err(error) = device.stop() {
            tracing::debug!(%error, "resetting it regardless");
        }
        device.reset_mac()?;
        device.work_around_errata();
        device.start_link()?;
        device.take_dropped();
        Ok(device)
    }

    /// Ends all DMA, and waits for what is under way.
    fn stop(&self) -> Result<()> {
        self.write(IMC, !0);
        self.write(RCTL, 0);
        self.modify(TCTL, TCTL_ENABLE, 0);
        // Frames under way finish meanwhile. So does the throttling timer of the last interrupt,
        // which aborts QEMU 7.2 if it expires after MSI-X is turned off.
        sleep(Duration::from_millis(10));
        self.modify(CTRL, 0, CTRL_MASTER_DISABLE);
        self.wait("DMA that never ends", || self.read(STATUS) & STATUS_MASTER_ENABLED == 0)
    }

    fn reset_mac(&self) -> Result<()> {
        // Room for two jumbo frames each way. The division takes effect at a reset, and outlasts it.
        self.write(PBA, 20);
        // Owning the MDIO keeps the reset from cutting into the firmware's use of the PHY.
        self.owning_mdio(|| {
            self.modify(CTRL, 0, CTRL_RESET);
            // No register may be touched just after a reset begins.
            sleep(Duration::from_millis(1));
            self.wait("a reset that never completes", || self.read(CTRL) & CTRL_RESET == 0)
        })?;
        self.wait("an NVM that never loads", || self.read(EEC) & EEC_AUTO_READ_DONE != 0)?;
        // The PHY is configured from the NVM only now, and nothing tells when that is over.
        sleep(Duration::from_millis(25));
        // A reset unmasks interrupts.
        self.write(IMC, !0);
        self.write(ICR, !0);
        Ok(())
    }

    /// Sets the reserved and sparsely documented bits as Intel's own driver does for this part.
    fn work_around_errata(&self) {
        self.modify(CTRL, 1 << 29, 0);
        self.modify(CTRL_EXT, 1 << 23, 1 << 22);
        self.modify(TARC, 0xf << 27, 1 << 26);
        // Without these, PCI Express power saving can lose completions and hang the transmitter.
        self.modify(GCR, 0, 1 << 22 | 1 << 27);
        self.modify(GCR2, 0, 1);
    }

    /// Has the MAC follow whatever the PHY negotiates. A link that is up stays up.
    fn start_link(&self) -> Result<()> {
        let unwanted =
            CTRL_MASTER_DISABLE | CTRL_FORCE_SPEED_AND_DUPLEX | CTRL_FLOW_CONTROL | CTRL_STRIP_VLAN;
        self.modify(CTRL, unwanted, CTRL_SET_LINK_UP);
        // Linux powers the PHY down as it lets go, and resetting the MAC does not undo that.
        self.owning_mdio(|| {
            let control = self.access_phy(MDIC_PHY_CONTROL | MDIC_READ)?;
            let wanted = control & !PHY_POWER_DOWN | PHY_NEGOTIATE;
            if control != wanted {
                let value = u32::from(wanted | PHY_RESTART_NEGOTIATION);
                self.access_phy(MDIC_PHY_CONTROL | MDIC_WRITE | value)?;
            }
            Ok(())
        })
    }

    /// Runs `act` while the firmware stays off the PHY.
    fn owning_mdio(&self, act: impl FnOnce() -> Result<()>) -> Result<()> {
        let granted = self.wait("firmware that keeps the PHY to itself", || {
            self.modify(EXTCNF_CTRL, 0, EXTCNF_CTRL_SOFTWARE_OWNS_MDIO);
            self.read(EXTCNF_CTRL) & EXTCNF_CTRL_SOFTWARE_OWNS_MDIO != 0
        });
        let outcome = granted.and_then(|()| act());
        self.modify(EXTCNF_CTRL, EXTCNF_CTRL_SOFTWARE_OWNS_MDIO, 0);
        outcome
    }

    fn access_phy(&self, command: u32) -> Result<u16> {
        self.write(MDIC, command);
        self.wait("a PHY that never answers", || self.read(MDIC) & MDIC_READY != 0)?;
        match self.read(MDIC) {
            answer if answer & MDIC_ERROR == 0 => Ok(answer as u16),
            _ => Err(self.faulty(Fault("an error from its PHY"))),
        }
    }

    /// The address that a reset loads from the NVM into the first receive filter.
    pub fn mac(&self) -> Result<Mac> {
        let (low, high) = (self.read(RAL), self.read(RAH));
        let ([a, b, c, d], [e, f, ..]) = (low.to_le_bytes(), high.to_le_bytes());
        let mac = [a, b, c, d, e, f];
        let is_valid = high & RAH_VALID != 0 && mac != [0; 6] && a & 1 == 0;
        is_valid.then_some(Mac(mac)).ok_or_else(|| self.faulty(Fault("no MAC address of its own")))
    }

    pub fn is_link_up(&self) -> Result<bool> {
        Ok(self.status()? & STATUS_LINK_UP != 0)
    }

    /// The frames lost since the last call: for want of room, to a bad CRC, or as too long.
    pub fn take_dropped(&self) -> u64 {
        // All ones is what a device that has gone gives.
        let counts = [MPC, CRCERRS, ROC].map(|counter| self.read(counter));
        counts.into_iter().filter(|&count| count != !0).map(u64::from).sum()
    }

    /// Sends both rings' causes to vector 0, with no delay, and leaves them masked.
    pub fn route_interrupts(&self) {
        self.modify(CTRL_EXT, CTRL_EXT_AUTO_MASK, CTRL_EXT_PBA_SUPPORT);
        self.write(
            IVAR,
            IVAR_RECEIVE_ON_VECTOR_0 | IVAR_TRANSMIT_ON_VECTOR_0 | IVAR_EVERY_WRITE_BACK,
        );
        self.write(EIAC, CAUSE_RECEIVE | CAUSE_TRANSMIT);
        for delay in [EITR, RDTR, RADV] {
            self.write(delay, 0);
        }
    }

    /// Forgets the past, and unmasks `causes`. Once this returns, whatever the device has done is
    /// either in memory or yet to interrupt.
    pub fn unmask(&self, causes: u32) -> Result<()> {
        self.function.clear_interrupt();
        self.write(ICR, CAUSE_RECEIVE | CAUSE_TRANSMIT);
        self.write(IMS, causes);
        // Writes are posted. Without this read, the one to ICR could land after the caller's last
        // look at the rings, and erase the cause of a frame that came in between.
        self.status().map(drop)
    }

    pub fn mask(&self) {
        self.write(IMC, CAUSE_RECEIVE | CAUSE_TRANSMIT);
    }

    fn status(&self) -> Result<u32> {
        match self.read(STATUS) {
            u32::MAX => Err(self.faulty(Fault("all ones, as a device that is unplugged does"))),
            status => Ok(status),
        }
    }

    fn wait(&self, otherwise: &'static str, is_done: impl Fn() -> bool) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            // The clock comes first, so that a stall of ours is not blamed on the device.
            let is_late = Instant::now() > deadline;
            match (is_done(), is_late) {
                (true, _) => return Ok(()),
                (false, true) => return Err(self.faulty(Fault(otherwise))),
                (false, false) => sleep(Duration::from_micros(100)),
            }
        }
    }

    pub fn faulty(&self, fault: Fault) -> crate::Error {
        fault.of(self.function.name())
    }

    fn read(&self, register: usize) -> u32 {
        self.registers.read(register)
    }

    #[inline(always)]
    pub fn write(&self, register: usize, value: u32) {
        self.registers.write(register, value);
    }

    pub fn modify(&self, register: usize, clear: u32, set: u32) {
        self.write(register, self.read(register) & !clear | set);
    }
}

impl<F: Function> Drop for Device<F> {
    fn drop(&mut self) {
        if let Err(error) = self.stop() {
            tracing::warn!(%error, "cannot stop a NIC, so the IOMMU will");
        }
    }
}
