//! The most even way to write a number as a product, for `MPI_Dims_create`.

/// Factors are tried from the largest down. The best have the least difference between the largest and the smallest,
/// and among those the greatest factors, compared from the smallest up, as in MPICH.
struct Search {
    count: usize,
    primes: Vec<u64>,
    chosen: Vec<u64>,
    best: Vec<u64>,
    /// That difference in `best`.
    spread: u64,
}

/// In rising order, each as often as it divides the number.
fn primes_of(mut number: u64) -> Vec<u64> {
    let (mut primes, mut next) = (Vec::new(), 2);
    while next * next <= number {
        match number % next {
            0 => {
                primes.push(next);
                number /= next;
            }
            _ => next += 1,
        }
    }
    primes.extend((number > 1).then_some(number));
    primes
}

impl Search {
    /// Tries the ways to go on from `chosen` with factors whose product is `rest`. Those allowed are in rising order.
    fn extend(&mut self, rest: u64, allowed: &[u64]) {
        let Some(later) = (self.count - self.chosen.len()).checked_sub(1) else {
            let spread = self.chosen[0] - self.chosen[self.count - 1];
            let is_greater = self.chosen.iter().rev().gt(self.best.iter().rev());
            if spread < self.spread || (spread == self.spread && is_greater) {
                (self.spread, self.best) = (spread, self.chosen.clone());
            }
            return;
        };
        let divisors =
            Vec::from_iter(allowed.iter().copied().filter(|&it| rest.is_multiple_of(it)));
        let largest_prime =
            self.primes.iter().rfind(|&&it| rest.is_multiple_of(it)).map_or(1, |&it| it);
        for (at, &factor) in divisors.iter().enumerate() {
            // No factor may be below this, or the difference would be worse than the best.
            let floor = self.chosen.first().unwrap_or(&factor).saturating_sub(self.spread);
            if floor.saturating_pow(later as u32) > rest / factor {
                break;
            }
            if factor >= largest_prime && factor.saturating_pow(later as u32 + 1) >= rest {
                self.chosen.push(factor);
                self.extend(rest / factor, &divisors[..=at]);
                self.chosen.pop();
            }
        }
    }
}

/// At most `count` factors of a positive number, largest first. Any that are missing are 1. `count` is not 0.
pub fn balanced(number: u32, count: usize) -> Vec<u64> {
    let mut primes = primes_of(number.into());
    if primes.len() <= count {
        primes.reverse();
        return primes;
    }
    let mut divisors = vec![1];
    for prime in &primes {
        divisors.extend(Vec::from_iter(divisors.iter().map(|it| it * prime)));
        divisors.sort_unstable();
        divisors.dedup();
    }
    let mut search =
        Search { count, primes, chosen: Vec::new(), best: Vec::new(), spread: u64::MAX };
    search.extend(number.into(), &divisors);
    search.best
}
