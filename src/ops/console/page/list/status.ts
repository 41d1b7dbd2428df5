/** What the list says besides its rows: what is wrong with the store, and what it means that there are none. */

import type { StoreHealth } from '../../summary.js'
import { type KeyName, mayChange } from '../kit/api.js'
import { Dialog } from '../kit/dialog.js'
import { button, type Child, emptyBox, errorBox, field, h } from '../kit/dom.js'
import { countOf, linkTo } from '../kit/words.js'
import { type Filter, filtersIn, hashOf, isNarrowed, NO_FILTER } from './filter.js'

export interface Status {
  readonly filter: Filter
  readonly store: StoreHealth
  readonly unreadable: readonly KeyName[]
  /** Damaged records that the count met, which this listing may not have. */
  readonly unreadableInCount: number
  readonly isWhole: boolean
}

const MOST_NAMED = 5
const STOPPED = 'Requests get 503, and keys may be missing here. Follow “The store is stopped” in the runbook.'
const STORE_TROUBLES: Record<StoreHealth, string> = {
  ready: '',
  'store-unavailable': 'The store can be read, but takes no writes. Requests get 503. The server’s log has the error.',
  'store-lost-writes': `The store is stopped, because it has lost writes. ${STOPPED}`,
  'store-paused':
    'The store is paused on purpose. New requests get 503, and verdicts wait, until “unavez store resume”.',
  'store-clock-ahead':
    'This console waits, because the store’s clock has run ahead of its own. Set right the wrong one.',
  'store-copying': 'The store is stopped, because a copy of its keys is not finished. Requests get 503.',
  'store-moved': 'The store is stopped, because its keys have moved to another one. Open the console on that store.',
  'store-clock-leap': `The store is stopped, because its clock leapt. ${STOPPED}`,
}

export function warningsOf(status: Status): Child[] {
  const { store, unreadable } = status
  const names = unreadable.slice(0, MOST_NAMED).map(({ tenant, key }) => `${key} (${tenant})`)
  const which = names.length > 0 ? `: ${names.join(', ')}${unreadable.length > MOST_NAMED ? ', …' : ''}` : ''
  const advice = 'Such a key stays taken, and may be unknown. The server’s log has the cause.'
  return [
    store !== 'ready' && errorBox(STORE_TROUBLES[store]),
    damaged(status) > 0 && errorBox(`${countOf(damaged(status), 'record')} cannot be read${which}. ${advice}`),
  ]
}

export type Emptiness = Status | 'loading' | 'failing' | 'unsound'

export function noRows(status: Emptiness): HTMLElement {
  if (status === 'unsound') return emptyBox('Correct the filter', 'No key is listed while a field above has an error.')
  if (status === 'loading') return h('p', { className: 'empty soft' }, 'Looking…')
  if (status === 'failing') return emptyBox('Not known', 'The keys cannot be listed until the server answers.')
  const { filter, store, isWhole } = status
  if (!isWhole) return emptyBox('None found so far', `Not every key has been looked through. ${reachOf(filter)}`)
  const offer = filter.search !== '' && mayChange() && forgottenKeyOffer(filter)
  // A pause hides no key.
  if ((store !== 'ready' && store !== 'store-paused') || damaged(status) > 0) {
    return emptyBox('Not known', 'None was found, but the trouble above may be hiding some.', offer)
  }
  if (isNarrowed(filter)) return emptyBox('No key matches', reachOf(filter), widerSearch(filter), offer)
  if (filter.state === 'unknown')
    return emptyBox('Nothing to settle', 'No key is unknown. New ones show here by themselves.')
  return emptyBox('No keys', filter.state === 'all' ? 'The store has none.' : `None is ${filter.state}.`)
}

/** Whatever may have kept a key out of this list. */
function reachOf(filter: Filter): string {
  const { state, search } = filter
  const filters = filtersIn(filter)
  const among = `only among the ${state} keys`
  const reach = search
    ? `Whole keys, ids and labels were looked for in every state, but parts of them and paths ${among}.`
    : `It looked ${among}.`
  return [
    filters && `A filter is on: ${filters}.`,
    state === 'all' ? 'Check the spelling. The key may also have expired.' : reach,
  ].join(' ')
}

function widerSearch(filter: Filter): Child {
  const wider = hashOf({ ...NO_FILTER, search: filter.search })
  const isWider = filter.search !== '' && wider !== hashOf(filter)
  return isWider && h('p', {}, h('a', { href: wider }, 'Search all keys, with no filter'))
}

function damaged({ unreadable, unreadableInCount }: Status): number {
  return Math.max(unreadable.length, unreadableInCount)
}

/** The way to the page of a key that the store does not have, where it can be marked as taken. */
function forgottenKeyOffer(filter: Filter): HTMLElement {
  const ask = button('Mark a key as taken…', 'quiet link', () => askWhichKey(filter))
  return h('p', { className: 'soft' }, 'Has a restore forgotten it? ', ask)
}

function askWhichKey(filter: Filter): void {
  const input = (value: string): HTMLInputElement =>
    h('input', { value, required: true, maxLength: 255, pattern: '.*\\S.*', autocapitalize: 'off' })
  const [tenant, key] = [input(filter.tenant), input(filter.search)]
  const dialog = new Dialog('Which key was forgotten?', undefined)
  dialog.offer('Look it up', false)
  dialog.onConfirm = () => location.assign(linkTo({ tenant: tenant.value.trim(), key: key.value.trim() }).href)
  dialog.show(field('Tenant', tenant, 'Just as the list shows it for this caller’s other keys.'), field('Key', key))
}
