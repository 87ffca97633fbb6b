//! The pages of the KV cache. A page is free again when the last list that holds it is dropped.

use std::cell::RefCell;
use std::rc::Rc;

use crate::backend::PAGE;
use crate::error::{Error, Result};

struct PagePool {
    /// How many lists hold each page. Pages beyond its end have never been used.
    holders: Vec<u32>,
    free: Vec<u32>,
    size: usize,
}

impl PagePool {
    fn take(&mut self) -> Result<u32> {
        if let Some(page) = self.free.pop() {
            self.holders[page as usize] = 1;
            return Ok(page);
        }
        if self.holders.len() == self.size {
            return Err(Error::Device(format!(
                "all {} pages of the KV cache are in use; run fewer sequences at once",
                self.size
            )));
        }
        self.holders.push(1);
        Ok(self.holders.len() as u32 - 1)
    }
}

/// The pages of one sequence, in order.
pub(super) struct PageList {
    pool: Rc<RefCell<PagePool>>,
    pages: Vec<u32>,
}

impl PageList {
    /// An empty list in a new pool of `size` pages. Other lists come from [`Self::share`].
    pub fn in_new_pool(size: usize) -> Self {
        let pool = PagePool {
            holders: Vec::new(),
            free: Vec::new(),
            size,
        };
        Self {
            pool: Rc::new(RefCell::new(pool)),
            pages: Vec::new(),
        }
    }

    /// Another list that holds the first `count` pages of this one. They must be full, so that
    /// neither list writes to them again.
    pub fn share(&self, count: usize) -> Self {
        let pages = self.pages[..count].to_vec();
        let mut pool = self.pool.borrow_mut();
        for &page in &pages {
            pool.holders[page as usize] += 1;
        }
        Self {
            pool: Rc::clone(&self.pool),
            pages,
        }
    }

    pub fn grow_to(&mut self, positions: usize) -> Result<()> {
        while self.pages.len() * PAGE < positions {
            self.pages.push(self.pool.borrow_mut().take()?);
        }
        Ok(())
    }

    pub fn truncate(&mut self, count: usize) {
        let mut pool = self.pool.borrow_mut();
        // In reverse, so that the next sequence gets them in the same order.
        for page in self.pages.drain(count..).rev() {
            pool.holders[page as usize] -= 1;
            if pool.holders[page as usize] == 0 {
                pool.free.push(page);
            }
        }
    }

    /// How many lists of the pool hold `page`.
    pub fn holders(&self, page: u32) -> usize {
        self.pool.borrow().holders[page as usize] as usize
    }

    /// Of the whole pool.
    pub fn free_pages(&self) -> usize {
        let pool = self.pool.borrow();
        pool.size - pool.holders.len() + pool.free.len()
    }

    pub fn pages(&self) -> &[u32] {
        &self.pages
    }
}

impl Drop for PageList {
    fn drop(&mut self) {
        self.truncate(0);
    }
}
