import { NoTransactionsError } from './errors.js'
import type { Store } from './store.js'

/** Opens at the first call that needs it, and again at the next if that fails. */
export function lazyStore<Client>(open: () => Promise<Store<Client>>): Store<Client> {
  let opening: Promise<Store<Client>> | undefined
  const opened = (): Promise<Store<Client>> => {
    opening ??= Promise.resolve()
      .then(open)
      .catch((error) => {
        opening = undefined
        throw error
      })
    return opening
  }
  return {
    insert: async (row) => (await opened()).insert(row),
    swap: async (row, expected) => (await opened()).swap(row, expected),
    get: async (id) => (await opened()).get(id),
    list: async (query) => (await opened()).list(query),
    // A build that only imports the guard must not touch the store.
    purge: async (limit) => (await opening)?.purge(limit) ?? 0,
    countTallies: async (times) => (await opened()).countTallies?.(times),
    begin: async () => (await opened()).begin?.() ?? Promise.reject(new NoTransactionsError()),
    close: async () => (await opening?.catch(() => undefined))?.close(),
  }
}
