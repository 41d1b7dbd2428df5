/** The notes that the kit keeps for itself. They lie among the keys, so whatever loses keys loses them too. */
import { noteTenant } from '../../engine/storage/notes.js'
import type { KeyId, Reading, RowWrite } from '../../engine/storage/store.js'
import { type Call, type Driver, LATER } from './driver.js'

export const OWN_TENANT = noteTenant('store')

/** The year 6429: no clock that is merely wrong reaches it, and it fits in six bytes. */
export const NEVER = 2 ** 47

export function partitionOf(driver: Driver, id: KeyId): number {
  return driver.partitions?.of(id) ?? 0
}

export function partitionsOf(driver: Driver): number[] {
  return Array.from({ length: driver.partitions?.count ?? 1 }, (_, partition) => partition)
}

/** The first of `name`, `name.1`, `name.2` and so on that falls in the partition. */
export function ownId(driver: Driver, name: string, partition: number): KeyId {
  for (let suffix = 0; ; suffix++) {
    const id = { tenant: OWN_TENANT, key: suffix === 0 ? name : `${name}.${suffix}` }
    if (partitionOf(driver, id) === partition) return id
  }
}

/** A row that is never written. To read it checks a batch's conditions, and gives the store's time. */
export function absentId(driver: Driver, partition = 0): KeyId {
  return ownId(driver, 'absent', partition)
}

/** One call in a batch of its own, with no conditions. */
export async function callUnwatched(driver: Driver, call: Call): Promise<Reading & { readonly written: boolean }> {
  const committed = await driver.commit({ partition: partitionOf(driver, call.id), conditions: [], calls: [call] })
  const answer = committed === 'refused' ? undefined : committed.answers[0]
  if (!answer || answer === LATER) throw new Error("The store's driver did not answer a batch of one call")
  return { row: undefined, ...answer }
}

/** Writes over the row that was read, or inserts if there was none. */
export function replace(driver: Driver, write: RowWrite, read: Reading): ReturnType<typeof callUnwatched> {
  return callUnwatched(driver, { id: write, write, ...(read.row && { expected: read.row.revision }) })
}
