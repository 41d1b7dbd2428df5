/** Which of the store's listings hold the keys that a filter asks for. No key comes from two of them. */

import { CONTRADICTED, lookupOf, lookupOfId, lookupsOf } from '../../engine/storage/filing.js'
import type { Row, RowPage, RowQuery } from '../../engine/storage/store.js'
import { isOpen, type KeyRecord, type State } from '../../model/record.js'
import type { ExactSearch } from './search.js'

/** The part of a filter that an index can answer. */
interface IndexedFilter {
  readonly state?: State | 'open' | undefined
  readonly tenant?: string | undefined
  readonly key?: string | undefined
  readonly operationId?: string | undefined
  readonly exact?: ExactSearch | undefined
  readonly labels?: Readonly<Record<string, string>> | undefined
  readonly contradicted?: boolean | undefined
}

export interface Source {
  /** Stands in a cursor. */
  readonly name: string
  readonly query: Omit<RowQuery, 'limit' | 'after'>
  /** In place of the store, for rows that have been read already. */
  list?(after: string | undefined): Promise<RowPage>
  /** Whether a key is this source's to give. The record is as it is stored. */
  gives(row: Row, record: KeyRecord): boolean
}

export function sourcesFor(filter: IndexedFilter): Source[] {
  const { state, tenant, key, exact } = filter
  const open = state === 'open' || (state !== undefined && isOpen({ state }))
  const lookups = lookupsFor(filter)
  const isByLabel =
    filter.operationId === undefined && exact === undefined && Object.keys(filter.labels ?? {}).length > 0
  // Open keys are listed oldest first, which only their own index can do.
  if (lookups.length === 0 || key !== undefined || (open && isByLabel)) {
    const untallied = state === 'running' && key === undefined
    return [{ name: 'all', query: { open, untallied, tenant, key, keysOnly: true }, gives: () => true }]
  }
  const names = exact?.names ?? []
  const isNamed = (row: Row): boolean => names.includes(row.key)
  return [
    // Many keys may have a label that is another's name, so that key comes first.
    ...names.map((name, index) => ({
      name: `named-${index}`,
      query: { tenant, key: name, keysOnly: true },
      gives: (row: Row) => row.key === name,
    })),
    {
      name: 'running',
      query: { open: true, untallied: true, tenant },
      gives: (row, record) => !isFiled(record) && !isNamed(row),
    },
    ...lookups.map((lookup) => ({
      name: `filed-${lookup}`,
      query: { lookup },
      gives: (row: Row, record: KeyRecord) =>
        isFiled(record) && !isNamed(row) && lookups.find((each) => lookupsOf(record)?.includes(each)) === lookup,
    })),
  ]
}

/** Each key that the filter matches is filed under one of these. */
function lookupsFor({ operationId, exact, labels = {}, contradicted }: IndexedFilter): readonly number[] {
  if (operationId !== undefined) return [lookupOfId(operationId)]
  if (exact) return exact.lookups
  // The longest label is the likeliest to be a rare one.
  const [label] = Object.values(labels).sort((a, b) => b.length - a.length)
  if (label !== undefined) return [lookupOf(label)]
  return contradicted ? [CONTRADICTED] : []
}

function isFiled(record: KeyRecord): boolean {
  return record.state !== 'running'
}
