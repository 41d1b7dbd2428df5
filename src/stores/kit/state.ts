/** A store's identity, and whether it is stopped: a row of JSON, with a copy in each partition. */
import { randomInt, randomUUID } from 'node:crypto'
import type { KeyId, Reading, Row, RowWrite, StopCause } from '../../engine/storage/store.js'
import { asBuffer } from '../../model/bytes.js'
import { upgradeState } from '../../upgrade/state.js'
import type { Hold } from './clock.js'
import type { Driver } from './driver.js'
import { callUnwatched, NEVER, OWN_TENANT, ownId, partitionsOf, replace } from './own-rows.js'

export interface Stop {
  readonly cause: StopCause
  readonly detail: string
  readonly at: number
  /** The same in both stores of one copy. */
  readonly copyId?: string | undefined
}

/** `store copy` makes and ends these stops. */
export function isOfCopy(stop: Stop | undefined): boolean {
  return stop?.copyId !== undefined
}

export function isPause(stop: Stop | undefined): boolean {
  return stop?.cause === 'paused'
}

export function pauseAt(at: number): Stop {
  return { cause: 'paused', detail: `it was paused at ${dateOf(at)}`, at }
}

export function dateOf(time: number): string {
  return new Date(time).toISOString()
}

export interface Acceptance {
  readonly by: string
  readonly reason: string
  readonly at: number
}

export interface State {
  readonly id: string
  /** The row's revision. It rises with each change, and every batch requires the one that its process knows. */
  readonly revision: number
  readonly stopped?: Stop | undefined
  /** A pause has begun: no work starts, and what is running may still save. */
  readonly pausingSince?: number | undefined
  /** The driver's `origin` when the rows were last known to be whole. */
  readonly origin?: string | undefined
  /** The latest acceptance of a loss. */
  readonly accepted?: Acceptance | undefined
  /** When a loss of writes was last accepted. A clock that leapt loses none. */
  readonly lossAcceptedAt?: number | undefined
  /** When the store last began to serve again, after a pause, a stop or a move. */
  readonly reopenedAt?: number | undefined
  readonly hold?: Hold | undefined
  /** Its rows are an older version's, and whoever opens it must finish their migration. */
  readonly isUpgrading?: boolean | undefined
}

/** A state with no origin adopts the present one, and a database that shows none is taken at its word. */
export function hasOtherOrigin(state: State | undefined, origin: string | undefined): boolean {
  return origin !== undefined && state?.origin !== undefined && state.origin !== origin
}

const NAME = 'state'

/** The row that makes a store with one partition. Insert it in the transaction that creates the schema. */
export function identityRow(): RowWrite {
  return rowFor({ tenant: OWN_TENANT, key: NAME }, { id: randomUUID(), revision: 1 })
}

/** Gives an identity to a store whose schema has no transaction to carry `identityRow`. It is safe to repeat. */
export async function createIdentity(driver: Driver, more: Pick<State, 'isUpgrading'> = {}): Promise<void> {
  const [first, ...others] = stateIds(driver) as [KeyId, ...KeyId[]]
  const ours = { ...more, id: randomUUID(), revision: 1 }
  const { row } = await callUnwatched(driver, { id: first, write: rowFor(first, ours) })
  const winner = row ? stateIn(row) : ours
  await Promise.all(others.map((id) => callUnwatched(driver, { id, write: rowFor(id, winner) })))
}

export async function hasIdentity(driver: Driver): Promise<boolean> {
  const readings = await Promise.all(stateIds(driver).map((id) => callUnwatched(driver, { id })))
  return readings.some(({ row }) => row)
}

/** One for each partition. */
export function stateIds(driver: Driver): KeyId[] {
  return partitionsOf(driver).map((partition) => ownId(driver, NAME, partition))
}

/** One partition's state row, as it was read. */
export interface StateRow extends Reading {
  readonly id: KeyId
}

/** Those that can be reached. One server that is down must not stop the others. */
export async function readStateRows(driver: Driver, ids: readonly KeyId[] = stateIds(driver)): Promise<StateRow[]> {
  const results = await Promise.allSettled(ids.map(async (id) => ({ id, ...(await callUnwatched(driver, { id })) })))
  const stateRows = results.flatMap((result) => (result.status === 'fulfilled' ? [result.value] : []))
  if (stateRows.length === 0) throw (results[0] as PromiseRejectedResult).reason
  return stateRows
}

export function newestState(stateRows: readonly StateRow[]): State | undefined {
  const [newest] = stateRows.flatMap(({ row }) => row ?? []).sort((a, b) => b.revision - a.revision)
  return newest && stateIn(newest)
}

/** Brings the rows up to `state`. False if another process changed one of them first. */
export async function writeStateRows(driver: Driver, stateRows: readonly StateRow[], state: State): Promise<boolean> {
  const behind = stateRows.filter(({ row }) => row?.revision !== state.revision)
  const results = await Promise.all(behind.map((read) => replace(driver, rowFor(read.id, state), read)))
  return results.every(({ written, row }) => written || row?.revision === state.revision)
}

/**
 * The revision follows the time, so that a change made on a restored copy outranks the changes that the copy lacks.
 * The random part tells apart two changes of one millisecond.
 */
export function changed(state: State, changes: Partial<State>, now: number): State {
  return { ...state, ...changes, revision: Math.max(state.revision, Math.min(now * 32, NEVER)) + randomInt(1, 32) }
}

function rowFor(id: KeyId, { id: identity, revision, ...state }: State): RowWrite {
  const body = Buffer.from(JSON.stringify({ identity, ...state }))
  return { ...id, revision, open: false, body, claimedAt: 1, lifetime: NEVER }
}

function stateIn({ body, revision }: Row): State {
  try {
    const { identity: id, ...state } = upgradeState(JSON.parse(asBuffer(body).toString()))
    if (typeof id === 'string') return { ...state, id, revision }
  } catch {
    // Reported below, as a state with no identity is.
  }
  throw new Error('The state that this store keeps of itself is damaged: restore the store from a backup')
}
