import { existsSync } from 'node:fs'
import type { Store } from '../core/storage/store.js'

/**
 * Opens a store by URL, and loads its driver only then: `sqlite:FILE`, `postgres://…` or `redis://…`.
 * With `create: false`, a store that has never been used is an error rather than an empty one.
 *
 * @example
 * const store = await openStore(process.env.STORE_URL)
 */
export async function openStore(
  url: string | undefined,
  { create = true }: { readonly create?: boolean } = {},
): Promise<Store> {
  if (!url) throw new TypeError('The store has no URL: give sqlite:FILE, postgres://… or redis://…')
  if (/^postgres(ql)?:\/\//.test(url))
    return (await import('./postgres/index.js')).openPostgres(url, { migrate: create })
  if (/^rediss?:\/\//.test(url)) return (await import('./redis/index.js')).openRedis(url, { create })
  const file = /^sqlite:(?:\/\/)?(.+)$/.exec(url)?.[1]
  // The URL may hold a password, so it is not repeated.
  if (!file) throw new RangeError('store is not a URL that unavez knows: write sqlite:FILE, postgres://… or redis://…')
  if (!create && !existsSync(file)) throw new Error(`Cannot open the SQLite store ${file}: there is no such file`)
  return (await import('./sqlite/index.js')).openSqlite(file)
}
