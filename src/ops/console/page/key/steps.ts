import type { KeyDetail, StepJson } from '../../present.js'
import { card, h } from '../kit/dom.js'
import { errorOf, timeOf } from '../kit/words.js'

const STATES: Record<StepJson['state'], string> = {
  done: 'done',
  running: 'running',
  'no-effect': 'no effect',
  'in-doubt': 'in doubt',
}

export function stepsCard({ steps }: KeyDetail): HTMLElement {
  return card(
    'Steps',
    h('ol', { className: 'steps', ariaLabel: 'Steps' }, ...steps.map(itemOf)),
    h('small', {}, 'Each step has its own id for the provider. Later steps show once they start.'),
  )
}

function itemOf({ name, id, state, startedAt, value, error }: KeyDetail['steps'][number], index: number): HTMLElement {
  return h(
    'li',
    { className: state },
    h(
      'div',
      { className: 'row' },
      h('b', {}, `${index + 1}. `, h('bdi', {}, name)),
      h('span', { className: `badge ${state}` }, STATES[state]),
      h('small', {}, timeOf(startedAt)),
    ),
    h('code', { className: 'id' }, id),
    value && 'text' in value && h('pre', { tabIndex: 0, ariaLabel: `Value of ${name}` }, value.text),
    value && 'error' in value && h('small', {}, `Its value is hidden. ${value.error}.`),
    error && h('small', {}, `It threw ${errorOf(error)}.`),
  )
}
