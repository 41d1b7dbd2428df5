/** One key's row. */
import type { KeyJson } from '../../present.js'
import { h } from '../kit/dom.js'
import { badgesOf, causeOf, chipsOf, errorOf, linkTo, timeOf } from '../kit/words.js'

export interface RowData {
  readonly key: KeyJson
  readonly isExact: boolean
  /** The list's title does not give this key's state. */
  readonly showsState: boolean
  readonly isSelectable: boolean
}

export interface Row {
  readonly element: HTMLElement
  readonly age: HTMLElement
  readonly link: HTMLElement
  readonly box: HTMLInputElement
}

export function rowOf({ key, isExact, showsState, isSelectable }: RowData): Row {
  const box = h('input', { type: 'checkbox', ariaLabel: `Select ${key.key}` })
  const age = h('td', { className: 'age', title: `First request: ${timeOf(key.claimedAt)}` })
  const link = linkTo(key)
  const exact = isExact && h('span', { className: 'badge exact' }, 'exact match')
  const element = h(
    'tr',
    { className: key.contradicted ? 'contradicted' : '' },
    h('td', { className: 'pick' }, isSelectable && h('label', {}, box)),
    age,
    h('td', { className: 'name' }, link, h('small', {}, h('bdi', {}, key.tenant), ' ', exact)),
    h('td', { className: 'labels' }, chipsOf(key.labels)),
    whatHappened(key, showsState),
  )
  element.onclick = ({ target }) => {
    // Selecting a label to copy it must not open the key.
    if (!(target as Element).closest('a, .pick') && !getSelection()?.toString()) link.click()
  }
  return { element, age, link, box }
}

function whatHappened(key: KeyJson, showsState: boolean): HTMLElement {
  const { cause, error, stepInDoubt } = key
  const finished = key.steps.findLast((step) => step.state === 'done')?.name
  const badge = (className: string, text: string, step: string): HTMLElement =>
    h('span', { className: `badge step ${className}` }, text, h('bdi', {}, step))
  return h(
    'td',
    { className: 'happened' },
    h(
      'div',
      { className: 'chips' },
      ...(showsState || !cause || key.contradicted ? badgesOf(key) : []),
      cause && h('span', {}, causeOf(cause)),
      stepInDoubt !== null && badge('in-doubt', 'in doubt: ', stepInDoubt),
      stepInDoubt === null && finished !== undefined && badge('', 'after ', finished),
    ),
    h('small', {}, [key.request ?? key.route, error && errorOf(error)].filter(Boolean).join(' · ')),
  )
}
