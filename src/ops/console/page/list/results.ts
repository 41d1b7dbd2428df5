/** What a verdict on many keys would do, or did: the keys, grouped by their fate. */

import type { KeyJson } from '../../present.js'
import { wordsFor } from '../key/history.js'
import { fill, h } from '../kit/dom.js'
import { causeOf, countOf, linkTo } from '../kit/words.js'

export interface KeyResult {
  readonly key: KeyJson
  /** In a preview, `settled` and `forced` mean that it would be. `failed` may or may not have been saved. */
  readonly result: 'settled' | 'forced' | 'already' | 'refused' | 'failed' | 'not-sent'
  readonly code: string | null
  readonly message: string | null
  /** The last that a person or a late result did to a key that was refused. */
  readonly latest: KeyJson['history'][number] | null
}

const REFUSALS: Readonly<Record<string, string>> = {
  'too-early':
    'the grace period has not ended, so the request may still be under way. Ask the provider again once it has.',
  contradicted: 'a late result reported an effect. Settle each on its own page.',
  'another-step': 'a step is in doubt, which has an id of its own. Settle each on its own page.',
  'another-attempt': 'there has been another attempt since you looked.',
  'another-kind': 'keys of routes take a response, and keys of “once” a value. Settle the two kinds apart.',
  'unknown-again':
    'it was freed before, or ran again after the period. Ask the provider anew, and settle each on its own page.',
  'not-unknown': 'no longer unknown.',
  'not-found': 'no longer in the store.',
}

const ORDER: readonly KeyResult['result'][] = ['settled', 'forced', 'already', 'failed', 'not-sent', 'refused']

/** A group this small is shown open. */
const FEW = 5

export function isDone({ result }: KeyResult): boolean {
  return result === 'settled' || result === 'already'
}

export function resultsOf(results: readonly KeyResult[], isPreview: boolean): HTMLElement {
  const groups = new Map<string, KeyResult[]>()
  for (const result of results.toSorted((a, b) => ORDER.indexOf(a.result) - ORDER.indexOf(b.result))) {
    const words = fateOf(result, isPreview)
    if (!groups.has(words)) groups.set(words, [])
    groups.get(words)?.push(result)
  }
  return h('div', { className: 'stack results' }, ...[...groups].map(([words, group]) => groupOf(words, group)))
}

function fateOf(one: KeyResult, isPreview: boolean): string {
  switch (one.result) {
    case 'settled':
      return isPreview ? 'will be settled.' : 'settled.'
    case 'forced':
      return 'will be settled by force, within the grace period.'
    case 'already':
      return 'had this verdict already.'
    case 'refused':
      return `${isPreview ? 'will be left' : 'left'}: ${refusalOf(one)}`
    case 'failed':
      return isPreview
        ? 'will be left: the store failed.'
        : 'may or may not have been settled. It is safe to send again.'
    case 'not-sent':
      return 'not sent.'
  }
}

/** It leaves out times, so that the keys which one person settled form one group. */
function refusalOf({ code, message, latest }: KeyResult): string {
  const refusal = REFUSALS[code ?? ''] ?? message ?? ''
  if (code !== 'not-unknown' || !latest) return refusal
  if (latest.type === 'verdict' && latest.outcome === 'not-executed') {
    const advice = 'A retry runs the work again, so mark as taken any that was paid.'
    return `freed by ${latest.by}, as not executed (${latest.reason}). ${advice}`
  }
  const [title, detail] = wordsFor(latest)
  return `${refusal} ${title}${detail ? ` (${detail})` : ''}.`
}

function groupOf(words: string, group: readonly KeyResult[]): HTMLElement {
  const list = h('ul')
  const summary = h('summary', {}, h('b', {}, countOf(group.length, 'key')), ` ${words}`)
  const details = h('details', { className: group.every(isDone) ? '' : 'left' }, summary, list)
  // Thousands of lines are made only for somebody who asks to see them.
  details.ontoggle = () => {
    fill(list)
    if (details.open) for (const result of group) list.append(lineOf(result))
  }
  details.open = group.length <= FEW
  return details
}

function lineOf({ key }: KeyResult): HTMLElement {
  // The key opens in another tab, which gets this one's token, so that the results stay.
  const link = Object.assign(linkTo(key), { target: '_blank', rel: 'opener' })
  const facts = [key.tenant, key.request ?? key.route, key.cause && causeOf(key.cause, key.error)]
    .filter(Boolean)
    .join(' · ')
  return h('li', {}, link, h('small', {}, facts))
}
