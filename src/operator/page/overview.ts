import type { Summary } from '../summary.js'
import { get } from './api.js'
import { card, h } from './dom.js'
import { ageOf } from './words.js'

/** Shown at once and filled in later, so that the list need not wait for the counts. */
export function overview(): HTMLElement {
  const count = h('p', { className: 'figure' }, '…')
  const oldest = h('p', { className: 'figure' }, '…')
  const pausedCount = h('a', { className: 'figure', href: '#state=paused' }, '…')
  const pausedNote = h('small', {}, 'Waiting to resume.')
  const chart = h('ol', { className: 'chart' }, h('li'))
  get<Summary>('summary').then(
    ({ unknown, oldestMs, ages, paused: { retry, background } }) => {
      count.textContent = unknown.toLocaleString()
      oldest.textContent = unknown > 0 ? ageOf(oldestMs) : 'None'
      const paused = retry.count + background.count
      pausedCount.textContent = paused.toLocaleString()
      pausedCount.ariaLabel = `Show the paused keys: ${paused}`
      if (paused > 0) pausedNote.textContent = `Oldest: ${ageOf(Math.max(retry.oldestMs, background.oldestMs))}.`
      const most = Math.max(1, ...ages.map((age) => age.count))
      chart.replaceChildren(
        ...ages.map((age) => {
          const bar = h('i', { className: age.count > 0 ? '' : 'none' })
          bar.style.height = `${(3.4 * age.count) / most}rem`
          return h('li', {}, h('b', {}, age.count.toLocaleString()), bar, h('span', { className: 'soft' }, age.label))
        }),
      )
    },
    () => {
      for (const figure of [count, oldest, pausedCount]) figure.textContent = '?'
    },
  )
  return h(
    'div',
    { className: 'overview' },
    card('Unknown keys', count, h('small', {}, 'Held until each is settled.')),
    card('Oldest unknown', oldest, h('small', {}, 'Since its first request.')),
    card('Unknown keys by age', chart),
    card('Paused keys', pausedCount, pausedNote),
  )
}
