import { join } from 'node:path'
import { openStore } from '../src/stores/open.js'
import { startPostgres } from './postgres.js'
import { type Server, scratchFolder } from './processes.js'
import { has } from './programs.js'
import { startCluster, startRedis } from './redis.js'

export interface StartedStore {
  readonly url: string
  /** None for SQLite. */
  readonly servers: readonly Server[]
}

export type StoreKind = 'sqlite' | 'postgres' | 'redis' | 'cluster'

export function isInstalled(kind: StoreKind): boolean {
  return kind === 'sqlite' || has(kind === 'postgres' ? 'postgres' : 'redis-server')
}

export const STORE_KINDS: readonly StoreKind[] = ['sqlite', 'postgres', 'redis', 'cluster']

/** Its servers, with a store that has been created on them. */
export async function startStore(kind: StoreKind): Promise<StartedStore> {
  const started = await startServers(kind)
  await initStore(started.url)
  return started
}

/** What `unavez store init` does. */
export async function initStore(url: string): Promise<void> {
  await (await openStore(url, { create: true, logger: { info() {}, warn() {}, error() {} } })).close()
}

/** A place for a store, with nothing in it yet. */
export async function startServers(kind: StoreKind): Promise<StartedStore> {
  if (kind === 'sqlite') return { url: `sqlite:${join(scratchFolder(), 'keys.db')}`, servers: [] }
  const servers =
    kind === 'cluster' ? await startCluster() : [await (kind === 'postgres' ? startPostgres() : startRedis())]
  return { url: servers[0]?.url ?? '', servers }
}
