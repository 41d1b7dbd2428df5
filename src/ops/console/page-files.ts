/** The build replaces this module with one that holds the files, so that they go wherever a bundler takes the code. */
import { readdirSync, readFileSync } from 'node:fs'
import { sep } from 'node:path'

/** The text of each of the console's files, by its path. */
export function pageFiles(): Record<string, string> {
  const folder = new URL('./page/', import.meta.url)
  const names = readdirSync(folder, { recursive: true, encoding: 'utf8' })
    .filter((name) => /\.(html|css|js|svg)$/.test(name))
    .map((name) => name.replaceAll(sep, '/'))
  return Object.fromEntries(names.map((name) => [name, readFileSync(new URL(name, folder), 'utf8')]))
}
