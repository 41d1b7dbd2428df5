import type { Store } from './store.js'
import { NoTransactionsError } from './store.js'

export interface LazyStore<Client> extends Store<Client> {
  /** If the store has not opened, fails every call that waits for it or comes later, and returns true. */
  giveUpUnlessOpen(): boolean
  isOpen(): boolean
}

/** Opens at the first call that needs it, and again at the next if that fails. */
export function lazyStore<Client>(open: () => Promise<Store<Client>>): LazyStore<Client> {
  let opening: Promise<Store<Client>> | undefined
  let failWaitingCalls: ((error: Error) => void) | undefined
  let state: 'unopened' | 'open' | 'given-up' = 'unopened'
  const closedError = (): Error => new Error('The store was closed before it opened')

  async function openNow(): Promise<Store<Client>> {
    const store = await open()
    if (state === 'given-up') await store.close()
    else state = 'open'
    return store
  }

  function opened(): Promise<Store<Client>> {
    if (state === 'given-up') return Promise.reject(closedError())
    opening ??= new Promise<Store<Client>>((resolve, reject) => {
      failWaitingCalls = reject
      openNow().then(resolve, reject)
    }).catch((error) => {
      opening = undefined
      throw error
    })
    return opening
  }

  return {
    giveUpUnlessOpen() {
      if (state === 'open') return false
      state = 'given-up'
      failWaitingCalls?.(closedError())
      return true
    },
    isOpen: () => state === 'open',
    insert: async (row) => (await opened()).insert(row),
    swap: async (row, expected) => (await opened()).swap(row, expected),
    get: async (id) => (await opened()).get(id),
    list: async (query) => (await opened()).list(query),
    purge: async (limit) => (await opened()).purge(limit),
    countTallies: async (times) => (await opened()).countTallies?.(times),
    begin: async (tenant) => (await opened()).begin?.(tenant) ?? Promise.reject(new NoTransactionsError()),
    close: async () => (await opening?.catch(() => undefined))?.close(),
  }
}
