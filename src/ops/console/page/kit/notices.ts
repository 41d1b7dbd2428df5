/** What became of a change. Notices lie over every view, so that one is seen wherever the operator has gone since. */
import { button, byId, type Child, h } from './dom.js'

const BRIEF_MS = 8000

/** A notice stays until it is dismissed, unless it is `brief`. */
export function announce(kind: 'brief' | 'lasting' | 'bad', ...content: Child[]): void {
  const notice = h('div', { className: `notice ${kind}` }, h('p', {}, ...content))
  notice.append(button('Dismiss', 'quiet', () => notice.remove()))
  for (const earlier of byId('notices').querySelectorAll('.brief')) earlier.remove()
  byId('notices').append(notice)
  if (kind === 'brief') setTimeout(() => notice.remove(), BRIEF_MS)
}
