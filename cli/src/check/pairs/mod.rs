//! `byway check --pairs`: times each pair of ranks on each rail, one at a time.
//!
//! Each rail gets an endpoint of its own. Rank 0 gives the [`Orders`], so neither a bad rail nor a
//! lost rank keeps the other pairs from being timed.

mod table;
mod trial;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use byway::{Address, Config, Endpoint, Rank, Transport};
use serde::{Deserialize, Serialize};

use self::table::{Row, Table};
use self::trial::Speed;
use super::orders::{Orders, absence};
use crate::output::Usage;

/// One of a rank's rails, with its endpoint's address or why it has none.
#[derive(Serialize, Deserialize)]
struct Offer {
    name: String,
    address: Result<Vec<u8>, String>,
}

/// What rank 0 asks of one end of a pair.
#[derive(Serialize, Deserialize)]
struct Order {
    rail: usize,
    partner: Vec<u8>,
    leads: bool,
}

type Outcome = Result<Option<Speed>, String>;

struct Member {
    orders: Orders,
    rails: Vec<(String, Result<Endpoint, String>)>,
}

pub fn main(config: &Config, size: u32, timeout: Duration, as_json: bool) -> Result<ExitCode> {
    Orders::as_rank(config, size, timeout, |orders| {
        if orders.job.size() < 2 {
            return Err(Usage("--pairs needs at least two ranks".into()).into());
        }
        let member = Member { rails: open_rails(&orders, config)?, orders };
        if member.orders.job.rank() > Rank(0) {
            return member.obey().map(|()| ExitCode::SUCCESS);
        }
        let table = Table::new(member.direct());
        table.print(as_json)?;
        Ok(if table.passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    })
}

fn open_rails(orders: &Orders, config: &Config) -> Result<Vec<(String, Result<Endpoint, String>)>> {
    let mut config = orders.beside(config);
    (config.connect_timeout, config.close_timeout) = (orders.patience, orders.patience);
    let mut transports = config.transports.clone();
    if transports.is_empty() {
        let rails = Endpoint::open(&config)?.counters().rails;
        transports.extend(rails.iter().filter_map(|rail| rail.name.parse().ok()));
    }
    let open = |transport: Transport| {
        let name = transport.to_string();
        config.transports = vec![transport];
        (name, Endpoint::open(&config).map_err(|error| error.to_string()))
    };
    Ok(transports.into_iter().map(open).collect())
}

/// The rail of `theirs` that faces one of `ours`: its namesake, or else the one that has the same
/// place among those of its kind.
fn counterpart(ours: &[Offer], rail: usize, theirs: &[Offer]) -> Option<usize> {
    let name = &ours[rail].name;
    let is_alike = |offer: &Offer| offer.name.split(':').next() == name.split(':').next();
    let place = ours[..rail].iter().filter(|offer| is_alike(offer)).count();
    let namesake = theirs.iter().position(|offer| offer.name == *name);
    namesake.or_else(|| (0..theirs.len()).filter(|&at| is_alike(&theirs[at])).nth(place))
}

impl Member {
    fn offers(&self) -> Vec<Offer> {
        let offer = |(name, endpoint): &(String, Result<Endpoint, String>)| Offer {
            name: name.clone(),
            address: endpoint.as_ref().map(|it| it.address().to_bytes().into()).map_err(Into::into),
        };
        self.rails.iter().map(offer).collect()
    }

    fn carry_out(&self, order: &Order) -> Outcome {
        let attempt = || {
            let rail = self.rails.get(order.rail).and_then(|(_, endpoint)| endpoint.as_ref().ok());
            let endpoint = rail.context("there is no such rail")?;
            let partner = endpoint.add_peer(&Address::from_bytes(&order.partner)?);
            trial::run(endpoint, partner, order.leads, self.orders.patience)
        };
        attempt().map_err(|error| format!("{error:#}"))
    }

    /// The part of every rank but 0.
    fn obey(&self) -> Result<()> {
        self.orders.tell(0, &self.offers())?;
        while let Some(order) =
            self.orders.hear(0, Duration::MAX).context("rank 0 gives no orders")?
        {
            self.orders.tell(0, &self.carry_out(&order))?;
        }
        Ok(())
    }

    /// Rank 0's part.
    fn direct(&self) -> Vec<Row> {
        let size = self.orders.job.size();
        let offers_of = |rank| match rank {
            0 => Ok(self.offers()),
            _ => {
                self.orders.hear(rank, self.orders.patience).map_err(|error| absence(rank, &error))
            }
        };
        let offers: Vec<Result<Vec<Offer>, String>> = (0..size).map(offers_of).collect();
        let mut absent: Vec<_> = offers.iter().map(|it| it.as_ref().err().cloned()).collect();
        let mut rows = Vec::new();
        for ranks in (0..size).flat_map(|low| (low + 1..size).map(move |high| [low, high])) {
            let before = rows.len();
            if let [Ok(ours), Ok(theirs)] = ranks.map(|rank| &offers[rank as usize]) {
                for rail in 0..ours.len() {
                    let Some(other) = counterpart(ours, rail, theirs) else { continue };
                    let ends = [(rail, &ours[rail]), (other, &theirs[other])];
                    rows.extend(self.time(ranks, ends, &mut absent));
                }
            }
            if rows.len() == before {
                let cause = ranks.iter().find_map(|&rank| absent[rank as usize].clone());
                let cause = cause.unwrap_or("they have no kind of rail in common".into());
                rows.push(Row::new(ranks, ["any", "any"], false, Err(cause)));
            }
        }
        // One that cannot be told ends when this rank does.
        (1..size).for_each(|rank| _ = self.orders.tell(rank, &None::<Order>));
        rows
    }

    /// Times two ranks on a rail, unless it is not meant to join them.
    fn time(
        &self,
        ranks: [u32; 2],
        ends: [(usize, &Offer); 2],
        absent: &mut [Option<String>],
    ) -> Option<Row> {
        let names = ends.map(|(_, offer)| offer.name.as_str());
        let addresses = [0, 1].map(|end| match &ends[end].1.address {
            Ok(bytes) => Address::from_bytes(bytes).map_err(|error| error.to_string()),
            Err(error) => Err(format!("at rank {}, {error}", ranks[end])),
        });
        let addresses = match addresses {
            [Ok(first), Ok(second)] => [first, second],
            [Err(error), _] | [_, Err(error)] => {
                return Some(Row::new(ranks, names, false, Err(error)));
            }
        };
        let is_local = addresses[0].shares_host_with(&addresses[1]);
        let orders = [0, 1].map(|end| Order {
            rail: ends[end].0,
            partner: addresses[1 - end].to_bytes().into(),
            leads: end == 0,
        });
        (is_local || names[0] != "sm")
            .then(|| Row::new(ranks, names, is_local, self.command(ranks, &orders, absent)))
    }

    /// Has both ends carry out their orders. A rank that does not answer gets no more.
    fn command(
        &self,
        ranks: [u32; 2],
        orders: &[Order; 2],
        absent: &mut [Option<String>],
    ) -> Result<Speed, String> {
        let check_present = |absent: &[Option<String>]| {
            ranks.iter().find_map(|&rank| absent[rank as usize].clone()).map_or(Ok(()), Err)
        };
        check_present(absent)?;
        let told = [0, 1].map(|end| match ranks[end] {
            0 => Ok(()),
            rank => self.orders.tell(rank, &orders[end]),
        });
        let mut outcomes = [Ok(None), Ok(None)];
        for (end, told) in told.into_iter().enumerate() {
            let outcome = told.and_then(|()| match ranks[end] {
                0 => Ok(self.carry_out(&orders[end])),
                rank => self.orders.hear(rank, trial::MOST_STEPS * self.orders.patience),
            });
            match outcome {
                Ok(outcome) => outcomes[end] = outcome,
                Err(error) => absent[ranks[end] as usize] = Some(absence(ranks[end], &error)),
            }
        }
        check_present(absent)?;
        let [lead, echo] = outcomes;
        lead.and_then(|speed| echo.and(speed.ok_or("it was not timed".into())))
    }
}
