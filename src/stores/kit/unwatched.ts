import type { KeyId, Reading, RowPage, RowQuery, RowWrite, Store, WriteResult } from '../../engine/storage/store.js'
import { FIRST_PAGE_SIZE, nextPageSize } from '../../engine/storage/store.js'
import { Batcher, batched } from './batcher.js'
import type { Committed, Driver } from './driver.js'
import { absentId, partitionOf, partitionsOf } from './own-rows.js'
import { changed, newestState, readStateRows, type State, stateIds, writeStateRows } from './state.js'

const MOST_TRIES = 5

export class StateRaceError extends Error {
  constructor() {
    super("The store's state keeps changing: try again")
  }
}

/** A store's rows and state as they are stored, also while it is stopped, for the commands that work on all of it. */
export class Unwatched {
  private readonly rows: Pick<Store, 'insert' | 'swap' | 'get'>

  constructor(private readonly driver: Driver) {
    const batchers = partitionsOf(driver).map(
      (partition) =>
        new Batcher(driver.lanes, async (calls) => {
          return ((await driver.commit({ partition, conditions: [], calls })) as Committed).answers
        }),
    )
    this.rows = batched((call) => (batchers[partitionOf(driver, call.id)] as Batcher).submit(call))
  }

  get(id: KeyId): Promise<Reading> {
    return this.rows.get(id)
  }

  insert(write: RowWrite): Promise<WriteResult> {
    return this.rows.insert(write)
  }

  swap(write: RowWrite, expected: number): Promise<WriteResult> {
    return this.rows.swap(write, expected)
  }

  /** Writes over whatever is there. */
  async put(write: RowWrite): Promise<void> {
    let result = await this.insert(write)
    while (!result.written) result = await (result.row ? this.swap(write, result.row.revision) : this.insert(write))
  }

  async now(): Promise<number> {
    return (await this.get(absentId(this.driver))).now
  }

  /** By default every row, notes too. The next page is read while the caller works on this one. */
  async *pages(query: Omit<RowQuery, 'limit'> = {}): AsyncGenerator<RowPage> {
    let limit = FIRST_PAGE_SIZE
    let coming: Promise<RowPage> | undefined = this.driver.list({ ...query, limit })
    while (coming) {
      const page: RowPage = await coming
      limit = nextPageSize(limit, page.rows)
      coming = page.next === undefined ? undefined : this.driver.list({ ...query, after: page.next, limit })
      // Its failure is heard at the next turn of this loop, if there is one.
      coming?.catch(() => {})
      yield page
    }
  }

  async state(): Promise<State> {
    const state = newestState(await readStateRows(this.driver))
    if (!state) throw new Error('The store has been emptied')
    return state
  }

  async origin(): Promise<string | undefined> {
    return this.driver.origin?.()
  }

  /**
   * Every batch requires the state that its process knows, so from then on none lands under the old one.
   * With no changes, it only finishes one that has not reached every partition.
   */
  async changeState(
    changes: (state: State, now: number) => Partial<State> | undefined,
    evenIfPartlyEmptied = false,
  ): Promise<State> {
    const ids = stateIds(this.driver)
    for (let tries = 0; tries < MOST_TRIES; tries++) {
      const [now, stateRows] = [await this.now(), await readStateRows(this.driver, ids)]
      if (stateRows.length < ids.length) throw new Error('A part of the store cannot be reached')
      const state = newestState(stateRows)
      // Writing a missing row would hide the loss.
      const present = stateRows.filter(({ row }) => row)
      if (!state || (present.length < ids.length && !evenIfPartlyEmptied))
        throw new Error('The store, or a part of it, has been emptied')
      const wanted = changes(state, now)
      const next = wanted ? changed(state, wanted, now) : state
      if (await writeStateRows(this.driver, present, next)) return next
    }
    throw new StateRaceError()
  }
}
